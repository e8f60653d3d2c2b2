"""The `model.py` of Triton's Python backend. It runs in Triton's environment, with nothing of Inferlane.

That backend has no implicit state, so the state and the context stay here, by sequence.
"""

import json
import os
import sys
from typing import Any

SPEC = json.loads(os.environ["PEER_SPEC"])
# The backend embeds the base Python, which knows nothing of the environment.
sys.path[:0] = SPEC["python_path"]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402
import triton_python_backend_utils as backend  # noqa: E402

_CONTEXT = 64
_RATE = np.array(16000)


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(SPEC["path"], options, ["CPUExecutionProvider"])
        # Sequence ids are consecutive, so an id modulo `slots` is a row that no open sequence shares.
        self._states = np.zeros((2, SPEC["slots"], 128), np.float32)
        self._contexts = np.zeros((SPEC["slots"], _CONTEXT), np.float32)

    def execute(self, requests: list[Any]) -> list[Any]:
        slots = np.array([request.correlation_id() for request in requests]) % SPEC["slots"]
        starts = slots[[bool(r.flags() & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START) for r in requests]]
        self._states[:, starts] = self._contexts[starts] = 0
        chunks = np.concatenate([request.inputs()[0].as_numpy() for request in requests])
        feed = {
            "input": np.hstack([self._contexts[slots], chunks]),
            "state": self._states.take(slots, axis=1),
        }
        output, self._states[:, slots] = self._session.run(["output", "stateN"], {**feed, "sr": _RATE})
        self._contexts[slots] = chunks[:, -_CONTEXT:]
        return [backend.InferenceResponse([backend.Tensor("y", row[None])]) for row in output]
