"""Streams of speech through the stock Silero model, beside bare onnxruntime and Triton's sequence batcher."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
