"""What a model's makers say about it, in its ONNX metadata and in the files that are published with it."""
