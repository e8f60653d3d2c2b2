"""Decides whether requests can share a batch without changing each other's answers."""
