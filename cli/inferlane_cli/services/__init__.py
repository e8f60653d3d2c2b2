"""The long-running processes behind `serve`, `broker` and `worker`."""
