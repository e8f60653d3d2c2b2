"""Executes batches, from inputs to each piece's outputs, and keeps models loaded and warm for that."""
