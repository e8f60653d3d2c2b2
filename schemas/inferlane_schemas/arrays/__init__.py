"""Tensors and images as numpy arrays, and their bytes on the wire. The broker never imports this folder."""
