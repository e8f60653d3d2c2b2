"""`inferlane optimize`: a faster model that gives nearly the same answers."""
