"""The configuration: its tables, and reading it from TOML files, model folders and Triton repositories."""
