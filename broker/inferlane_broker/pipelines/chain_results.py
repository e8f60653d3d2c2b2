"""Takes a chain's one answer apart, into what each of its nodes would have given."""

import struct
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from inferlane_broker.pipelines.tensors import Tensor
from inferlane_broker.scheduling.task import Task
from inferlane_schemas.pipelines.chains import Chain
from inferlane_schemas.wire.common import TRANSFORM

# How a timing travels.
SECONDS = struct.Struct("<f")


class NodeResult(NamedTuple):
    name: str
    tensors: list[Tensor]
    began: float
    ended: float


def by_node(chain: Chain, task: Task, tensors: list[Tensor], now: float) -> Iterator[NodeResult]:
    """The later nodes are timed by their executions, and the first has the rest, with all the waiting."""
    transforms = [each for each in tensors if each.spec.role == TRANSFORM]
    *outputs, timing = (each for each in tensors if each.spec.role != TRANSFORM)
    later_s = [seconds for (seconds,) in SECONDS.iter_unpack(timing.part)][1:]
    ends = accumulate(later_s, initial=max(task.started, now - sum(later_s)))
    results = [transforms, *([] for _ in later_s[1:]), outputs]
    for name, own, span in zip(chain.nodes, results, pairwise((task.arrived, *ends)), strict=True):
        yield NodeResult(name, own, *span)
