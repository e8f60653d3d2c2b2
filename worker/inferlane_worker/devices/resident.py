"""Runs a session whose outputs stay in the device's memory, for the next model of a chain to take there."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnxruntime import OrtValue

from inferlane_schemas.arrays.tensors import Array
from inferlane_worker.devices.session import reason
from inferlane_worker.models.model import Execute, ExecutionError

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class Resident:
    """An output on the device. It stands in for an array, and `np.asarray` copies it to the host."""

    def __init__(self, value: OrtValue, owner: object) -> None:
        self.value = value
        self.shape = tuple(value.shape())
        name = value.data_type().removeprefix("tensor(").removesuffix(")")
        self.dtype = np.dtype(_NUMPY_NAMES.get(name, name))
        # The value is only a reference into its binding, whose inputs it may share memory with.
        self._owner = owner

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        try:
            array = np.asarray(self.value.numpy(), dtype)
            # On the CPU, that is a view of the value's own memory.
            return array.copy() if self.value.device_name() == "cpu" else array
        except Exception as error:
            raise ExecutionError(reason(error)) from None


def resident_execute(session: Any, device_type: str, device_id: int) -> Execute:
    """Each execution has a binding of its own, since its outputs outlast it."""
    names = [output.name for output in session.get_outputs()]

    def resident(feed: Mapping[str, Any]) -> list[Any]:
        try:
            binding = session.io_binding()
            feed = {
                name: each if isinstance(each, Resident) else np.require(each, requirements=["C", "A"])
                for name, each in feed.items()
            }
            for name, each in feed.items():
                if isinstance(each, Resident):
                    binding.bind_ortvalue_input(name, each.value)
                else:
                    binding.bind_cpu_input(name, each)
            for name in names:
                binding.bind_output(name, device_type, device_id)
            session.run_with_iobinding(binding)
            return [Resident(value, (binding, feed)) for value in binding.get_outputs()]
        except Exception as error:
            raise ExecutionError(reason(error)) from None

    return resident
