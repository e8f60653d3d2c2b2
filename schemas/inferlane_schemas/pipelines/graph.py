"""A pipeline's structure, from the configuration alone: what feeds what, in which order, and how often.

A node runs once for each member of every fan-out above it. Those fan-outs, outermost first, are its *scope*.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

from inferlane_schemas.config.tables import FUNCTION_FLAGS, Config, NodeConfig, PipelineConfig
from inferlane_schemas.errors import SetupError, choices, quoted

MAX_NESTING = 4
Scope = tuple[str, ...]


class Ref(NamedTuple):
    """A node's output, or, with no node, an input of the pipeline. A port of digits is a position."""

    node: str
    port: str

    def __str__(self) -> str:
        return f"{self.node}.{self.port}" if self.node and self.port else self.node or self.port


@dataclass(eq=False)
class Node:
    name: str
    config: NodeConfig
    # The broker's name for the model, pipeline or function that this node calls.
    target: str
    inputs: dict[str, Ref]
    scope: Scope = ()
    # Some path from this node to an output has no catching node, so its failure ends the request.
    fatal: bool = False

    @property
    def output_scope(self) -> Scope:
        return (*self.scope, self.name) if self.config.fan_out else self.scope


@dataclass(eq=False)
class Graph:
    """One pipeline's nodes and outputs. `pruned` names the nodes that reach no output, and are left out."""

    name: str
    config: PipelineConfig
    # In an order in which they can run.
    nodes: dict[str, Node]
    outputs: dict[str, Ref]
    pruned: list[str] = field(default_factory=list)

    def scope_of(self, ref: Ref) -> Scope:
        return self.nodes[ref.node].output_scope if ref.node else ()

    def notes(self) -> list[str]:
        return [
            f"pipeline {quoted(self.name)}: node {quoted(n)} reaches no output, and is left out"
            for n in self.pruned
        ]

    def fault(self, text: str, node: str | None = None, port: str | None = None) -> SetupError:
        where = (f" node {quoted(node)}" if node else "") + (f" {port}" if port else "")
        return SetupError(f"pipeline {quoted(self.name)}{where}: {text}")


@dataclass
class FunctionSpec:
    """All that a worker needs to run one function node."""

    node: NodeConfig
    folder: Path
    # The inputs that are mapped, by name or by position.
    inputs: list[str]


def contract(node: NodeConfig, inputs: Iterable[str]) -> str:
    """What a broker and a worker must agree on about a function node, or its answers would be wrong."""
    words = [f"{node.function}({', '.join(inputs)}) -> {', '.join(node.outputs)}"]
    words += (kind for kind in FUNCTION_FLAGS if getattr(node, kind))
    if node.options:
        # Options may be secrets, and a contract is shown in logs.
        text = json.dumps(node.options, sort_keys=True, default=str)
        words.append(f"with options {hashlib.sha256(text.encode()).hexdigest()[:8]}")
    return " ".join(words)


def compile_graphs(config: Config) -> dict[str, Graph]:
    """Every pipeline, each after those that it uses. Raises SetupError."""
    uses = {}
    for name, pipeline in config.pipelines.items():
        if name in config.models:
            raise SetupError(f"{quoted(name)} names both a model and a pipeline; rename one")
        named = [used for node in pipeline.nodes.values() for used in (node.pipeline, *node.calls)]
        uses[name] = [used for used in named if used in config.pipelines]
    graphs: dict[str, Graph] = {}
    depths: dict[str | None, int] = {}
    for name in _in_order(uses, "pipelines use each other in a cycle"):
        graph = graphs[name] = _compile(name, config)
        nested = (depths.get(node.config.pipeline, 0) for node in graph.nodes.values())
        depths[name] = 1 + max(nested, default=0)
        if depths[name] > MAX_NESTING:
            raise graph.fault(f"pipelines are nested {depths[name]} deep; the limit is {MAX_NESTING}")
    return graphs


def function_specs(graphs: Mapping[str, Graph]) -> dict[str, FunctionSpec]:
    return {
        node.target: FunctionSpec(node.config, graph.config.folder or Path(), list(node.inputs))
        for graph in graphs.values()
        for node in graph.nodes.values()
        if node.config.function
    }


def _in_order(sources: Mapping[str, list[str]], complaint: str) -> list[str]:
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise SetupError(f"{complaint}: {' -> '.join(map(quoted, error.args[1]))}") from None


def _compile(name: str, config: Config) -> Graph:
    pipeline = config.pipelines[name]
    graph = Graph(name, pipeline, {}, {})
    for repeated in _repeated([*pipeline.inputs, *pipeline.nodes]):
        raise graph.fault(f"{quoted(repeated)} is used twice as the name of an input or a node; rename one")
    for windowed in pipeline.windows.keys() - pipeline.inputs:
        raise graph.fault(
            f"windows names {quoted(windowed)}, which is no input; {choices(windowed, pipeline.inputs)}"
        )
    nodes = {node: _node(graph, node, config) for node in pipeline.nodes}
    graph.outputs = {
        port: _ref(graph, text, None, f"output {quoted(port)}") for port, text in pipeline.outputs.items()
    }
    sources = {node.name: [ref.node for ref in node.inputs.values() if ref.node] for node in nodes.values()}
    order = _in_order(sources, f"pipeline {quoted(name)}: its nodes form a cycle")
    needed = {ref.node for ref in graph.outputs.values()}
    fatal = set(needed)
    for node in (nodes[each] for each in reversed(order)):
        node.fatal = node.name in fatal
        if node.name in needed:
            needed.update(sources[node.name])
        if node.fatal and not node.config.catch:
            fatal.update(sources[node.name])
    graph.pruned = [each for each in order if each not in needed]
    graph.nodes = {each: nodes[each] for each in order if each in needed}
    for node in graph.nodes.values():
        node.scope = _scope(graph, node)
    for port, ref in graph.outputs.items():
        if len(scope := graph.scope_of(ref)) > 1:
            advice = f"add a function with gather = true for the members of {quoted(scope[-1])}"
            raise graph.fault(
                f"{ref} lies within {len(scope)} fan-outs; {advice}", port=f"output {quoted(port)}"
            )
    return graph


def _repeated(names: list[str]) -> Iterator[str]:
    return (name for index, name in enumerate(names) if name in names[:index])


def _node(graph: Graph, name: str, config: Config) -> Node:
    node = graph.config.nodes[name]
    if not name or "." in name or "/" in name:
        raise graph.fault("a node's name cannot be empty or hold . or /", name)
    for repeated in _repeated(node.outputs):
        raise graph.fault("it is listed twice", name, f"output {quoted(repeated)}")
    wanted = [(node.model, [*config.models], "model"), (node.pipeline, [*config.pipelines], "pipeline")]
    wanted += [(called, [*config.models, *config.pipelines], "model or pipeline") for called in node.calls]
    for used, known, kind in wanted:
        if used is not None and used not in known:
            advice = choices(used, known) if known else f"add a [{kind.split()[0]}s.NAME] table"
            raise graph.fault(f"no {kind} is called {quoted(used)}; {advice}", name)
        if used in config.pipelines and config.pipelines[used].windows:
            raise graph.fault(f"pipeline {quoted(used)} has windows, so only a stream can feed it", name)
    target = node.model or node.pipeline or f"{graph.name}/{name}"
    if node.function and (target in config.models or target in config.pipelines):
        raise graph.fault(f"its scoped name {quoted(target)} is taken; rename one", name)
    given = graph.config.inputs if node.inputs is None else node.inputs
    texts = given if isinstance(given, dict) else {str(position): text for position, text in enumerate(given)}
    inputs = {port: _ref(graph, text, name, f"input {quoted(port)}") for port, text in texts.items()}
    return Node(name, node, target, inputs)


def _ref(graph: Graph, text: str, node: str | None, port: str) -> Ref:
    if text in graph.config.inputs:
        return Ref("", text)
    source, _, output = text.partition(".")
    if source not in graph.config.nodes:
        advice = choices(source, [*graph.config.inputs, *graph.config.nodes])
        raise graph.fault(f"no input or node is called {quoted(source)}; {advice}", node, port)
    return Ref(source, output)


def _scope(graph: Graph, node: Node) -> Scope:
    scopes = {port: graph.scope_of(ref) for port, ref in node.inputs.items()}
    deepest = max(scopes.values(), key=len, default=())
    for port, scope in scopes.items():
        if deepest[: len(scope)] != scope:
            raise graph.fault(
                f"it has a value for each member of {quoted(scope[-1])}, and another input one for each "
                f"member of {quoted(deepest[-1])}; they cannot line up, so gather one of them first",
                node.name,
                f"input {quoted(port)}",
            )
    if node.config.gather and not deepest:
        raise graph.fault("it gathers, but none of its inputs comes from a fan-out", node.name)
    return deepest[:-1] if node.config.gather else deepest
