"""The worker: batches requests and runs models on one device. Not public API."""

import os

# onnxruntime reads this when it is first imported; its API call for the same purpose comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
