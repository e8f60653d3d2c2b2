"""Limits the bytes that the gateway holds for its callers."""
