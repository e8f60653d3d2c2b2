"""Runs a session through buffers that stay allocated on the device."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnxruntime import OrtValue

from inferlane_schemas.arrays.tensors import Array
from inferlane_worker.devices.session import plain_execute, reason
from inferlane_worker.models.model import ExecutionError

# The limits of the cache. They trade device memory against allocating again for a shape that returns.
_MAX_BINDINGS = 64
_MAX_BYTES = 256 << 20


@dataclass
class _Buffers:
    binding: Any
    inputs: dict[str, Any]
    size: int = 0


class BoundExecute:
    """Keeps one binding for each recent set of input shapes, since a binding fails on any other shape.

    Outputs are copied to the host, so a later execution cannot overwrite them. With `steady_outputs`, the
    inputs' shapes determine the outputs' shapes, and the outputs' device buffers are reused too.
    """

    def __init__(self, session: Any, device_type: str, device_id: int, steady_outputs: bool) -> None:
        self._session = session
        self._place = (device_type, device_id)
        self._steady_outputs = steady_outputs
        self._outputs = [output.name for output in session.get_outputs()]
        self._plain = plain_execute(session)
        self._recent: OrderedDict[object, _Buffers] = OrderedDict()

    def __call__(self, feed: Mapping[str, Array]) -> list[Array]:
        if any(array.dtype.kind == "O" or not array.size for array in feed.values()):
            return self._plain(feed)
        key = tuple((name, array.dtype, array.shape) for name, array in feed.items())
        try:
            # A binding is put back only after a success. A failure leaves it in an unknown state.
            buffers = self._recent.pop(key, None)
            new = buffers is None
            buffers = buffers or self._allocate(feed)
            for name, array in feed.items():
                buffers.inputs[name].update_inplace(np.require(array, requirements=["C", "A"]))
                # Binding copies an input that a CPU node reads, so it has to follow every update.
                buffers.binding.bind_ortvalue_input(name, buffers.inputs[name])
            if new or not self._steady_outputs:
                for name in self._outputs:
                    buffers.binding.bind_output(name, *self._place)
            self._session.run_with_iobinding(buffers.binding)
            outputs: list[Array] = buffers.binding.copy_outputs_to_cpu()
        except Exception as error:
            raise ExecutionError(reason(error)) from None
        if self._place[0] == "cpu":
            outputs = [array.copy() for array in outputs]
        buffers.size = sum(array.nbytes for array in (*feed.values(), *outputs))
        self._recent[key] = buffers
        if new:
            self._evict()
        return outputs

    def _allocate(self, feed: Mapping[str, Array]) -> _Buffers:
        inputs = {
            name: OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, *self._place)
            for name, array in feed.items()
        }
        return _Buffers(self._session.io_binding(), inputs)

    def _evict(self) -> None:
        while len(self._recent) > 1 and (
            len(self._recent) > _MAX_BINDINGS or sum(b.size for b in self._recent.values()) > _MAX_BYTES
        ):
            self._recent.popitem(last=False)
