"""Inferlane beside mosec, Triton, LitServe and bare onnxruntime. docs/benchmark.md has the method."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
