# The manual as a site. `make docs` copies this file and docs/ to .cache/docs, and builds it there.
site_name: Inferlane

nav:
  - Home: index.md
  - Start: [tutorial.md, models.md, devices.md, runtimes.md, precision.md, guarantees.md]
  - Guides:
      - images.md
      - files.md
      - jobs.md
      - batching.md
      - pipelines.md
      - state.md
      - detection.md
      - text.md
      - sources.md
      - sinks.md
      - steps.md
      - workers.md
      - folders.md
      - reloading.md
      - gateway.md
      - openai.md
      - frigate.md
      - security.md
      - metrics.md
      - cluster.md
      - deploy.md
      - tuning.md
  - Reference:
      - commands.md
      - client.md
      - api.md
      - configuration.md
      - protocol.md
      - protocol-images.md
      - performance.md
      - benchmark.md
      - glossary.md
      - architecture.md
      - development.md

theme:
  # The default fonts would make every reader's browser call another site.
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - md_in_html
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../../client, ../../schemas]
          options:
            # The last three are for the gateway.
            filters: ["!^_", "!^send_singly$", "!^expect_any_size$", "!^state_bytes$"]
            heading_level: 3
            preload_modules: [inferlane_schemas]
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
