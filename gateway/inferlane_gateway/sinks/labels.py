"""The names of the classes in one stream's detections or top scores."""

import math
import time
from typing import Any

import numpy as np

from inferlane import Client, InferenceError, Result
from inferlane_schemas.arrays.topk import is_ranking

_STATUS_TIMEOUT_S = 3.0
# Results go without names while no broker answers, and must not each wait for one.
_RETRY_S = 10.0


class Labels:
    def __init__(self, client: Client) -> None:
        self._client = client
        # The epoch and the model's version that the names are for. An epoch may bring another model.
        self._key: tuple[str, str | None] | None = None
        self._names: dict[int, str] = {}
        self._retry_at = -math.inf

    def of(self, result: Result) -> list[Any] | None:
        """A name or None for each value of the output `index`, in its shape. None if there are no names."""
        outputs = result.outputs
        index = outputs.get("index")
        if not (isinstance(index, np.ndarray) and index.ndim and ("boxes" in outputs or is_ranking(outputs))):
            return None
        if self._key != (key := (result.epoch, result.version)):
            if time.monotonic() < self._retry_at:
                return None
            try:
                self._names, self._key = _names_in(self._client.status(_STATUS_TIMEOUT_S), result), key
            except InferenceError:
                self._retry_at = time.monotonic() + _RETRY_S
                return None
        if not self._names:
            return None
        names = np.array([self._names.get(number) for number in index.ravel().tolist()], object)
        return list(names.reshape(index.shape).tolist())


def _names_in(status: dict[str, Any], result: Result) -> dict[int, str]:
    """Empty unless the version that gave the result is still served, since another may have other classes."""
    name = next((stream["model"] for stream in status["streams"] if stream["name"] == result.stream), None)
    info = next((model["info"] for model in status["models"] if model["name"] == name), None)
    if not info or info["version"] != result.version:
        return {}
    return {number: label for number, label in enumerate(info.get("labels", ())) if label}
