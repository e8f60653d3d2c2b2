"""The long-running processes behind `serve`, `broker`, `worker` and `gateway`, and their children."""
