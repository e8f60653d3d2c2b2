"""`inferlane send`: sends files to a model, and prints the results."""
