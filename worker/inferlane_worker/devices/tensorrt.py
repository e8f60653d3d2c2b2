"""Has TensorRT build its engine while a model loads, and never during an execution.

Without a profile, it builds again whenever a shape leaves the range seen so far, which can take minutes. With
one, it builds as the session opens. So every free axis gets a range, and no other shape reaches it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.devices.providers import Providers
from inferlane_worker.models.model import Execute, ExecutionError, ShapeLimits
from inferlane_worker.models.signature import outside_limits

Shapes = dict[str, tuple[int, ...]]
# For each input and axis: its least, usual and greatest size.
Ranges = Mapping[tuple[str, int], tuple[int, int, int]]

_OPTIONS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")


@dataclass(frozen=True)
class Profile:
    """Shapes for each input with a free axis, and for any tensor in the graph that the user has named."""

    least: Shapes
    usual: Shapes
    most: Shapes

    @property
    def limits(self) -> ShapeLimits:
        return {name: (self.least[name], most) for name, most in self.most.items()}

    def options(self) -> dict[str, str]:
        return {
            option: ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
            for option, shapes in zip(_OPTIONS, (self.least, self.usual, self.most), strict=True)
            if shapes
        }


def profile_for(inputs: Sequence[Port], ranges: Ranges, options: Mapping[str, str]) -> Profile:
    """The shapes in `options`, completed from `ranges`. Raises SetupError if an axis has no greatest size."""
    least, usual, most = (_parse(option, options.get(option, "")) for option in _OPTIONS)
    for port in inputs:
        name, shape = port.name, port.shape
        if name not in most and not (shape is not None and all(isinstance(size, int) for size in shape)):
            known = [
                (size,) * 3 if isinstance(size, int) else ranges.get((name, axis))
                for axis, size in enumerate(shape or ("?",))
            ]
            if shape is None or not all(known):
                raise _unbounded(port, [each[2] if each else "SIZE" for each in known])
            for shapes, sizes in zip(
                (least, usual, most), zip(*filter(None, known), strict=True), strict=True
            ):
                shapes.setdefault(name, sizes)
        elif name in most and shape is not None and len(shape) == len(most[name]):
            least.setdefault(name, tuple(size if isinstance(size, int) else 1 for size in shape))
        elif name in most and shape is not None:
            raise SetupError(f"{_OPTIONS[2]} must give input {quoted(name)} {len(shape)} sizes")
    for name in least.keys() | usual.keys() | most.keys():
        shapes_of_one = [least.get(name, ()), usual.setdefault(name, most.get(name, ())), most.get(name, ())]
        if len(set(map(len, shapes_of_one))) > 1 or any(
            a > b or b > c for a, b, c in zip(*shapes_of_one, strict=True)
        ):
            raise SetupError(
                f"TensorRT's min, opt and max shapes for {quoted(name)} must be in rising order, with "
                f"the same number of sizes, and are {', '.join(map(str, map(list, shapes_of_one)))}"
            )
    # With no profile at all, a free axis inside the graph would be built for late, and not refused.
    # An input of one axis may hold a shape, and its profile would then be of its values.
    if not most and (fixed := next((each for each in inputs if len(each.shape or ()) > 1), None)):
        least = usual = most = {fixed.name: tuple(map(int, fixed.shape or ()))}
    return Profile(least, usual, most)


def _parse(option: str, text: str) -> Shapes:
    shapes: Shapes = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"(.+):([0-9]{1,9}(?:x[0-9]{1,9})*)", entry)
        if not match or match[1] in shapes:
            raise SetupError(
                f"{option} has {quoted(entry)}; give each input once, as in x:8x3x224x224,mask:8x128"
            )
        shapes[match[1]] = tuple(map(int, match[2].split("x")))
    return shapes


def _unbounded(port: Port, sizes: Sequence[int | str]) -> SetupError:
    example = f'{_OPTIONS[2]} = "{port.name}:{"x".join(map(str, sizes))}"'
    return SetupError(
        f"TensorRT must know the largest shape of input {quoted(port.name)}; set image_sizes or "
        f"padding.buckets if one of those fits, or {example} in provider_options.tensorrt"
    )


def without_profile(providers: Providers) -> Providers:
    """For trying the device with another graph than the model's."""
    return [(name, {k: v for k, v in options.items() if k not in _OPTIONS}) for name, options in providers]


def within(limits: ShapeLimits, run: Execute) -> Execute:
    def checking(feed: Mapping[str, Array]) -> list[Array]:
        for name in limits.keys() & feed.keys():
            if fault := outside_limits(limits, name, feed[name].shape):
                raise ExecutionError(fault)
        return run(feed)

    return checking if limits else run
