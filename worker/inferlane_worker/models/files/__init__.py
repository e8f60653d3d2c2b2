"""Reads a model's ONNX file, and the files that are published with it."""
