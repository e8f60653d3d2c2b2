"""Sentence embeddings, one sentence a request, beside bare onnxruntime and fastembed."""
