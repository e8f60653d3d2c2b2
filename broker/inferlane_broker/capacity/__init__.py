"""Counts and limits what the broker holds: requests, bytes, unsent messages and clients' shared memory."""
