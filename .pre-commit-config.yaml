# The hook uses the tools in .venv, so that it always agrees with CI. Install it with `make hooks`.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        files: '\.py$|^pyproject\.toml$'
        pass_filenames: false
