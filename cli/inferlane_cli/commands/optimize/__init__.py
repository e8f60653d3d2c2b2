"""`inferlane optimize`: searches for a faster model with nearly the same outputs. Start at `search.py`."""
