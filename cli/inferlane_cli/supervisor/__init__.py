"""Starts the workers and the gateway as child processes, and keeps them running."""
