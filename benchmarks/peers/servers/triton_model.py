"""The `model.py` of Triton's Python backend."""

import json
import os
import sys
from typing import Any

SPEC = json.loads(os.environ["PEER_SPEC"])
# The backend embeds the base Python, which knows nothing of the environment.
sys.path[:0] = SPEC["python_path"]

import triton_python_backend_utils as backend  # noqa: E402
from peer_model import Model  # noqa: E402


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self._run = Model(SPEC).run

    def execute(self, requests: list[Any]) -> list[Any]:
        rows = self._run([request.inputs()[0].as_numpy() for request in requests])
        return [backend.InferenceResponse([backend.Tensor("y", row[None])]) for row in rows]
