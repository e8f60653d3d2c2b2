"""ONNX's own test cases, one for each use of each operator."""

import functools
import os
import random
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.graphs import bare


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict
    expected: dict
    rtol: float
    atol: float

    @property
    def has_only_tensors(self):
        graph = self.model.graph
        return all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))

    def unservable_ports(self):
        """The names of inputs and outputs that are no tensors, or of a dtype that numpy itself lacks."""
        graph = self.model.graph
        return [
            value.name
            for value in (*graph.input, *graph.output)
            if not 0 < value.type.tensor_type.elem_type < onnx.TensorProto.BFLOAT16
        ]

    def matches(self, outputs):
        return all(self._close(outputs[name], expected) for name, expected in self.expected.items())

    def _close(self, got, expected):
        if not isinstance(expected, np.ndarray) or np.shape(got) != expected.shape:
            return False
        if expected.dtype.kind in "OU":
            return got.tolist() == expected.tolist()
        return got.dtype == expected.dtype and np.allclose(
            got, expected, self.rtol, self.atol, equal_nan=True
        )

    def passes_bare(self):
        try:
            return self.matches(bare(self.model)(self.feed))
        except Exception:
            return False

    def with_free_rows(self):
        """The model with the first axis of every input left free, and no shapes stated beyond the inputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for value in model.graph.input:
            if axes := value.type.tensor_type.shape.dim:
                axes[0].dim_param = f"n{axes[0].dim_value}"
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
        del model.graph.value_info[:]
        return model


def _arrays(ports, values):
    def convert(value):
        if isinstance(value, onnx.TensorProto):
            value = numpy_helper.to_array(value)
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value, dtype=object if value.dtype.kind == "U" else None)
        return value

    return {port.name: convert(value) for port, value in zip(ports, values, strict=False)}


@functools.cache
def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    return [
        Case(
            test.name,
            test.model,
            _arrays(test.model.graph.input, test.data_sets[0][0]),
            _arrays(test.model.graph.output, test.data_sets[0][1]),
            test.rtol,
            test.atol,
        )
        for test in sorted(tests, key=lambda test: test.name)
    ]


def chosen_cases(count):
    """A seeded sample, or every case under `make test-operators`."""
    cases = all_cases()
    return cases if os.environ.get("INFERLANE_ALL_OPERATORS") else random.Random(0).sample(cases, count)
