"""The `inferlane` command. Not public API."""
