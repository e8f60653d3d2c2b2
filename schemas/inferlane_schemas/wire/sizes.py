"""How many bytes a run's tensors take, and where its packages lie. Needs no numpy."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError, choices, printable, quoted
from inferlane_schemas.wire.client import Outcome
from inferlane_schemas.wire.codec import Buffer, Parts
from inferlane_schemas.wire.common import Limits, Signature, TensorSpec
from inferlane_schemas.wire.images import check_image

STRING = "string"
# The limit on the product of an empty tensor's other axes. They cost nothing to send, yet size buffers.
_EMPTY_ITEMS = 1 << 25
ITEM_BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "float16": 2,
    "int32": 4,
    "uint32": 4,
    "float32": 4,
    "int64": 8,
    "uint64": 8,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}


def describe(dtype: str, shape: Iterable[int | str] | None) -> str:
    """A tensor's type as errors and tables show it: `float32 [N,3]`."""
    return printable(f"{dtype} [{'...' if shape is None else ','.join(map(str, shape))}]")


def tensor_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * ITEM_BYTES[spec.dtype]


def is_joinable(tensors: Signature) -> bool:
    """Strings and encoded images must be read to be sized, so each such package is a run of its own."""
    return not any(spec.dtype == STRING or (spec.image and spec.image.lengths) for spec in tensors)


def check_name(kind: str, name: str, limits: Limits) -> None:
    if (size := len(name.encode(errors="replace"))) > limits.name_bytes:
        raise InferenceError(
            TOO_LARGE, f"{kind} name {quoted(name)} has {size} bytes; the limit is {limits.name_bytes}"
        )


@lru_cache(maxsize=256)
def package_sizes(tensors: Signature, limits: Limits) -> tuple[int | None, ...]:
    """Check a signature, and give each tensor's bytes in one package; None for strings, which vary."""
    if len(tensors) > limits.tensors:
        raise InferenceError(
            TOO_LARGE, f"a package has {len(tensors)} tensors; the limit is {limits.tensors}"
        )
    sizes: dict[str, int | None] = {}
    for spec in tensors:
        check_name("tensor", spec.name, limits)
        where = f"tensor {quoted(spec.name)}"
        if spec.name in sizes:
            raise InferenceError(INVALID_INPUT, f"{where} appears twice in one package")
        if len(spec.shape) > limits.rank:
            raise InferenceError(TOO_LARGE, f"{where} has {len(spec.shape)} axes; the limit is {limits.rank}")
        if any(size < 0 for size in spec.shape):
            raise InferenceError(INVALID_INPUT, f"{where} has a negative axis: {list(spec.shape)}")
        if spec.dtype not in ITEM_BYTES and spec.dtype != STRING:
            advice = choices(spec.dtype[:64], [*ITEM_BYTES, STRING])
            raise InferenceError(INVALID_INPUT, f"{where} has unknown dtype {quoted(spec.dtype)}; {advice}")
        most = min(limits.request_bytes, _EMPTY_ITEMS) if 0 in spec.shape else limits.request_bytes
        if math.prod(size or 1 for size in spec.shape) > most:
            raise InferenceError(
                TOO_LARGE,
                f"{where} is {describe(spec.dtype, spec.shape)}; the limit is {most} bytes",
            )
        if spec.image:
            check_image(spec.name, spec.dtype, spec.shape, spec.image)
        sizes[spec.name] = None if spec.dtype == STRING else tensor_bytes(spec)
    return tuple(sizes.values())


def description_bytes(tensors: Signature) -> int:
    """About what a signature takes in memory."""
    total = 0
    for spec in tensors:
        total += 200 + len(spec.name) + len(spec.dtype) + 32 * len(spec.shape)
        if spec.image:
            total += 200 * len(spec.image.crops) + 32 * len(spec.image.lengths)
    return total


def check_request_bytes(size: int, limits: Limits) -> None:
    if size > limits.request_bytes:
        raise InferenceError(
            TOO_LARGE,
            f"the request has {size} bytes; the limit is {limits.request_bytes}; "
            "send fewer rows at a time, or raise max_request_mb in the broker's configuration",
        )


def check_run(tensors: Signature, count: int, parts: Sequence[Buffer], limits: Limits) -> int:
    """Check that the parts hold exactly `count` packages of this signature, and return their bytes."""
    total = 0
    for spec, size, part in zip(tensors, package_sizes(tensors, limits), parts, strict=True):
        total += len(part)
        if count > 1 and (size is None or (spec.image and spec.image.lengths)):
            raise InferenceError(INVALID_INPUT, "a run with strings or encoded images must have a count of 1")
        if size is not None and len(part) != size * count:
            raise InferenceError(
                INVALID_INPUT,
                f"tensor {quoted(spec.name)}: expected {size * count} bytes for {count} package(s) of "
                f"{describe(spec.dtype, spec.shape)}, got {len(part)}",
            )
    check_request_bytes(total // count, limits)
    return total


def credit_bytes(outcome: Outcome, parts: Parts) -> int:
    """What an outcome takes from its receiver's credit."""
    size = sum(map(len, parts), len(outcome.state) if outcome.state else 0)
    return size + sum(map(len, filter(None, outcome.meta))) if outcome.meta else size


def cut_parts(parts: Parts, count: int, start: int, stop: int) -> Parts:
    """Packages `start` to `stop` of a run of `count`, without copying."""
    if stop - start == count:
        return parts
    return [memoryview(part)[len(part) // count * start : len(part) // count * stop] for part in parts]
