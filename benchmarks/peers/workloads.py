"""The models, the items sent to them, and the answers that bare onnxruntime gives for each item alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from benchmarks.common import mlp
from benchmarks.peers.install import CACHE, ROOT
from benchmarks.peers.servers.peer_model import SIDE_PIXELS, TOKEN_INPUTS
from tests.support import graphs, real_models

WIDTH, HEIGHT = 1920, 1080
_DIGITS = ROOT / "cli" / "inferlane_cli" / "data"


class BenchmarkError(Exception):
    """A side did not start, or did not answer as it must."""


@dataclass
class Workload:
    name: str
    path: Path
    # Without the batch axis. Tokens are [3, length], a row for each input; NV12 is one buffer of both planes.
    items: list[np.ndarray]
    kind: Literal["tensor", "tokens", "nv12"] = "tensor"
    # As a share of the answer's largest value.
    tolerance: float = 1e-4
    # Slow models are measured this many times longer, since each answer is a larger part of the count.
    stretch: float = 1.0

    @property
    def ragged(self) -> bool:
        return len({item.shape for item in self.items}) > 1

    @property
    def shape(self) -> list[int]:
        *fixed, last = self.items[0].shape
        return [*fixed, -1 if self.ragged else last]

    def spec(self) -> dict[str, object]:
        """What `peer_model.Model` needs to know."""
        dtype = self.items[0].dtype.name
        return {"path": str(self.path), "kind": self.kind, "dtype": dtype, "shape": self.shape}

    def feed(self, item: np.ndarray) -> dict[str, np.ndarray]:
        if self.kind == "tokens":
            return dict(zip(TOKEN_INPUTS, item[:, None], strict=True))
        if self.kind == "nv12":
            rgb = cv2.resize(cv2.cvtColor(item, cv2.COLOR_YUV2RGB_NV12), (SIDE_PIXELS, SIDE_PIXELS))
            item = rgb.transpose(2, 0, 1).astype(np.float32) / 255
        return {"x": item[None]}

    @cached_property
    def expected(self) -> list[np.ndarray]:
        run = graphs.bare(self.path)
        return [next(iter(run(self.feed(item)).values())) for item in self.items]

    def check(self, side: str, answers: Mapping[int, np.ndarray]) -> None:
        """`answers` are by the item's index, in any shape."""
        if not answers:
            raise BenchmarkError(f"{side} answered no request for {self.name}")
        for index, answer in answers.items():
            got, expected = answer.ravel(), self.expected[index].ravel()
            what = f"{side} gave a wrong answer for item {index} of {self.name}"
            if got.size != expected.size:
                raise BenchmarkError(f"{what}: {got.size} values in place of {expected.size}")
            error = np.abs(got - expected).max() / np.abs(expected).max()
            if not error <= self.tolerance:
                raise BenchmarkError(f"{what}: it is off by {error:.2g} of the largest value")


def _saved(model: object, name: str) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    return graphs.save(model, CACHE, name)


def _mlp() -> Workload:
    return Workload("mlp", _saved(mlp(), "mlp"), list(graphs.normal(256, 784)))


def _cnn() -> Workload:
    with np.load(_DIGITS / "digits.npz") as digits:
        images = digits["images"][:256, None].astype(np.float32) / 255
    return Workload("cnn", _DIGITS / "digits.onnx", list(images))


def _text(name: str, lengths: list[int]) -> Workload:
    rng = np.random.default_rng(0)
    items = [np.array([rng.integers(1000, 20_000, n), [1] * n, [0] * n], np.int64) for n in lengths]
    return Workload(name, real_models.minilm(), items, "tokens", stretch=1.5)


def _mixed() -> Workload:
    lengths = np.random.default_rng(0).lognormal(np.log(32), 0.7, 128).clip(8, 128)
    return _text("mixed", lengths.astype(int).tolist())


def _resnet() -> Workload:
    return Workload("resnet", real_models.resnet(18), list(graphs.normal(16, 3, 224, 224)), stretch=1.5)


def _frame(seed: int) -> np.ndarray:
    """Smooth, so that the order of resizing and converting hardly matters, and of a colour of its own."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 60, (9, 16), np.uint8) + 60 + 10 * seed
    uv = rng.integers(0, 16, (9, 16, 2), np.uint8) + rng.integers(100, 140, 2, np.uint8)
    uv = cv2.resize(uv, (WIDTH // 2, HEIGHT // 2)).reshape(-1, WIDTH)
    return np.concatenate([cv2.resize(y, (WIDTH, HEIGHT)), uv])


def _frames() -> Workload:
    classifier = graphs.parse(
        f"""(float[N,3,{SIDE_PIXELS},{SIDE_PIXELS}] x) => (float[N,10] y) {{
            a = Conv<strides=[4,4]>(x, u) b = Relu(a) c = Conv<strides=[2,2]>(b, v) d = Relu(c)
            e = GlobalAveragePool(d) f = Flatten(e) y = MatMul(f, w) }}""",
        u=graphs.normal(16, 3, 4, 4) / 7,
        v=graphs.normal(32, 16, 3, 3) / 12,
        w=graphs.normal(32, 10) / 6,
    )
    return Workload("frames", _saved(classifier, "classifier"), [*map(_frame, range(8))], "nv12", 0.02)


_BUILDERS: dict[str, Callable[[], Workload]] = {
    "mlp": _mlp,
    "cnn": _cnn,
    "minilm": lambda: _text("minilm", [32] * 64),
    "mixed": _mixed,
    "resnet": _resnet,
    "frames": _frames,
}


@cache
def workload(name: str) -> Workload:
    return _BUILDERS[name]()
