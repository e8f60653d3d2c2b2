"""The model as every peer runs it: a batch of raw items in, an array for each out.

The files in this folder run in the peers' environments, and import nothing of Inferlane.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
SIDE_PIXELS = 224


class Model:
    """`spec` has the model's `path`, its `threads`, and the `kind`, `dtype` and `shape` of an item."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = spec["threads"]
        options.inter_op_num_threads = 1
        # Threads that spin after a run would take CPU from the server's front end.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(spec["path"], options, ["CPUExecutionProvider"])
        self._dtype, self._shape, self._kind = np.dtype(spec["dtype"]), spec["shape"], spec["kind"]
        self.feed = {"tensor": self._tensors, "tokens": self._tokens, "nv12": self._frames}[self._kind]
        if self._kind == "nv12":
            import cv2

            cv2.setNumThreads(1)
            self._cv2 = cv2

    def run(self, items: Sequence[Any]) -> Sequence[np.ndarray]:
        """Each item is bytes or a contiguous array. The answers have no batch axis."""
        return self.split(self.session.run(None, self.feed(items))[0], items)

    def split(self, output: np.ndarray, items: Sequence[Any]) -> Sequence[np.ndarray]:
        if self._kind != "tokens":
            return output
        return [row[: self._array(item).shape[1]] for row, item in zip(output, items, strict=True)]

    def _array(self, item: Any) -> np.ndarray:
        return np.frombuffer(item, self._dtype).reshape(self._shape)

    def _tensors(self, items: Sequence[Any]) -> dict[str, np.ndarray]:
        data = items[0] if len(items) == 1 else b"".join(items)
        return {"x": np.frombuffer(data, self._dtype).reshape(-1, *self._shape)}

    def _tokens(self, items: Sequence[Any]) -> dict[str, np.ndarray]:
        arrays = [self._array(item) for item in items]
        padded = np.zeros((len(TOKEN_INPUTS), len(arrays), max(a.shape[1] for a in arrays)), self._dtype)
        for row, array in enumerate(arrays):
            padded[:, row, : array.shape[1]] = array
        return dict(zip(TOKEN_INPUTS, padded, strict=True))

    def _frames(self, items: Sequence[Any]) -> dict[str, np.ndarray]:
        """Planes are resized before they are converted, as in Inferlane: it is five times faster."""
        cv2, side = self._cv2, SIDE_PIXELS
        batch = np.empty((len(items), 3, side, side), np.float32)
        for row, item in zip(batch, items, strict=True):
            planes = self._array(item)
            height = len(planes) * 2 // 3
            y = cv2.resize(planes[:height], (side, side))
            uv = planes[height:].reshape(height // 2, -1, 2)
            uv = cv2.resize(uv, (side // 2, side // 2), interpolation=cv2.INTER_NEAREST)
            rgb = cv2.cvtColorTwoPlane(y, uv, cv2.COLOR_YUV2RGB_NV12)
            for plane, levels in zip(row, cv2.split(rgb), strict=True):
                np.multiply(levels, np.float32(1 / 255), out=plane)
        return {"x": batch}
