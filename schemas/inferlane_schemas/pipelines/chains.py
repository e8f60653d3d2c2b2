"""Finds a pipeline's chains: model nodes in a row, of which each feeds only the next.

A worker that has all of a chain's models can run them in one execution, and keep what lies between them.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from inferlane_schemas.pipelines.graph import Graph, Node, Ref
from inferlane_schemas.wire.common import TRANSFORM
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.worker import Link

Inputs = Mapping[str, Mapping[str, Ref]]


@dataclass(frozen=True)
class Chain:
    # The same for all chains with the same links, in any pipeline of any broker.
    name: str
    nodes: tuple[str, ...]
    links: tuple[Link, ...]
    # What the later nodes take from outside the chain, by its name in the job.
    extras: Mapping[str, Ref]


def find_chains(
    graph: Graph, inputs: Inputs, outputs: Mapping[str, Ref], infos: Mapping[str, ModelInfo]
) -> dict[str, Chain]:
    """By the name of each chain's first node. `inputs` and `outputs` have their ports by name."""
    plain = {name: infos[node.target] for name, node in graph.nodes.items() if _is_plain(node, inputs, infos)}
    readers: dict[str, set[str]] = {name: set() for name in plain}
    for reader, refs in (*inputs.items(), ("", outputs)):
        for ref in refs.values():
            # A frame's transform comes with the chain's answer, so any node may read it.
            if ref.node in plain and (ref.port != TRANSFORM or _has_output(plain[ref.node], TRANSFORM)):
                readers[ref.node].add(reader)
    by_last: dict[str, list[str]] = {}
    for name, info in plain.items():
        before = next(
            (
                each
                for each in by_last
                if readers[each] == {name}
                and graph.nodes[each].scope == graph.nodes[name].scope
                and _has_extras(name, each, _ancestors(by_last[each][0], inputs), inputs, plain[each])
                # Together, a model that takes batches would lose them to one that does not.
                and (plain[each].max_batch > 1) == (info.max_batch > 1)
            ),
            "",
        )
        by_last[name] = [*by_last.pop(before, ()), name]
    return {nodes[0]: _chain(nodes, inputs, plain) for nodes in by_last.values() if nodes[1:]}


def _is_plain(node: Node, inputs: Inputs, infos: Mapping[str, ModelInfo]) -> bool:
    """Whether it runs a model on the graph's own ports, with no state, and on any worker."""
    config, info = node.config, infos[node.target]
    own_ports = inputs[node.name].keys() <= {port.name for port in info.inputs} and not config.detect
    return bool(config.model) and own_ports and config.scatter == "even" and not info.stateful


def _ancestors(name: str, inputs: Inputs) -> set[str]:
    found, waiting = set[str](), [name]
    while waiting:
        parents = {ref.node for ref in inputs[waiting.pop()].values() if ref.node} - found
        found |= parents
        waiting += parents
    return found


def _has_extras(name: str, before: str, done: set[str], inputs: Inputs, info: ModelInfo) -> bool:
    """Whether all that it does not get from the model `before` it exists once the nodes `done` are."""
    return all(
        not ref.node or ref.node in done or (ref.node == before and _has_output(info, ref.port))
        for ref in inputs[name].values()
    )


def _has_output(info: ModelInfo, name: str) -> bool:
    return any(port.name == name for port in info.outputs)


def _chain(nodes: list[str], inputs: Inputs, infos: Mapping[str, ModelInfo]) -> Chain:
    links, extras = [Link(infos[nodes[0]].name)], dict[str, Ref]()
    for before, name in pairwise(nodes):
        handed, given = [], []
        for port, ref in inputs[name].items():
            if ref.node == before and _has_output(infos[before], ref.port):
                handed.append((port, ref.port))
            else:
                given.append((port, sent_as := f"{port} of model {len(links) + 1}"))
                extras[sent_as] = ref
        links.append(Link(infos[name].name, tuple(handed), tuple(given)))
    digest = hashlib.sha256(repr(links).encode()).hexdigest()[:8]
    return Chain(f"{' > '.join(link.model for link in links)} ({digest})", tuple(nodes), tuple(links), extras)
