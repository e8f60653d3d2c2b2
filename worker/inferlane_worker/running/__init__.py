"""Executes batches: builds their inputs, calls the model and splits its outputs."""
