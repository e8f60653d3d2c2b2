"""The table's rows, in the order of running, and what each must reach."""

from dataclasses import dataclass
from typing import Literal

from benchmarks.peers.settings import CALLERS, FEW_CALLERS

BEST_PEER = "the best peer"
CAPACITY = "capacity"
LABELS = {
    "inferlane": "Inferlane",
    "mosec": "mosec",
    "triton": "Triton",
    "litserve": "LitServe",
    "bare": "Bare onnxruntime",
}
PEER_NAMES = ("mosec", "triton", "litserve")
SERVERS = ("inferlane", *PEER_NAMES)

Method = Literal[
    "rate", "callers", "clients", "connections", "http", "lone_ms", "on_time", "memory", "start", "curve"
]


@dataclass(frozen=True)
class Target:
    """Inferlane's figure divided by that of `against`: a side, BEST_PEER or CAPACITY."""

    against: str
    relation: Literal["at least", "over", "at most", "under"] | None = None
    bound: float = 1.0


@dataclass(frozen=True)
class Row:
    name: str
    workload: str
    method: Method
    title: str
    targets: tuple[Target, ...] = ()
    sides: tuple[str, ...] = SERVERS
    # For the method `connections`: how many.
    count: int = 0

    @property
    def less_is_better(self) -> bool:
        return self.method in ("lone_ms", "memory", "start")


_ALL = tuple(LABELS)
_LEVEL = Target(BEST_PEER, "at least")


def _small(work: str, title: str, times: float) -> list[Row]:
    return [
        Row(work, work, "rate", f"{title}, requests/s", (Target(BEST_PEER, "at least", times),), _ALL),
        Row(f"{work}-callers", work, "callers", f"{title}, {CALLERS} callers, requests/s", (_LEVEL,)),
        Row(
            f"{work}-clients",
            work,
            "clients",
            f"{title}, {CALLERS} Python clients, requests/s",
            (Target(BEST_PEER),),
        ),
        Row(
            f"{work}-lone",
            work,
            "lone_ms",
            f"{title}, lone request, ms",
            (Target(BEST_PEER, "at most", 1.4),),
            _ALL,
        ),
    ]


def _connections(count: int, share: float) -> Row:
    title = f"MLP, {count} connection{'s' * (count > 1)}, requests/s"
    return Row(
        f"mlp-{count}", "mlp", "connections", title, (Target("mosec", "at least", share),), count=count
    )


def _large(work: str, title: str, share: float) -> Row:
    return Row(work, work, "rate", f"{title}, requests/s", (Target("bare", "at least", share), _LEVEL), _ALL)


ROWS = [
    *_small("mlp", "MLP", 3.0),
    _connections(1, 1.0),
    _connections(FEW_CALLERS, 1.2),
    _connections(CALLERS, 0.85),
    *_small("cnn", "Small CNN", 2.0),
    Row("cnn-curve", "cnn", "curve", "Small CNN"),
    Row(
        "gateway",
        "cnn",
        "http",
        "Small CNN over HTTP, requests/s",
        (Target("triton", "at least", 0.6),),
        ("inferlane", "triton"),
    ),
    Row("memory", "cnn", "memory", "Small CNN, two workers, MB", (Target("mosec", "at most"),)),
    Row("start", "cnn", "start", "Start to first answer, s", (Target("mosec", "under", 1.5),)),
    _large("minilm", "MiniLM, 32 tokens", 0.92),
    Row("minilm-curve", "minilm", "curve", "MiniLM, 32 tokens"),
    Row(
        "overload",
        "minilm",
        "on_time",
        "MiniLM at twice capacity, on-time results/s",
        (Target(CAPACITY, "at least", 0.9), Target(BEST_PEER, "over")),
    ),
    _large("mixed", "MiniLM, mixed lengths", 0.9),
    _large("resnet", "ResNet-18", 0.92),
    Row("frames", "frames", "rate", "1080p NV12, frames/s", (Target(BEST_PEER, "at least", 1.2),), _ALL),
]
