"""Limits the memory that requests and responses take, and moves unread responses to disk."""
