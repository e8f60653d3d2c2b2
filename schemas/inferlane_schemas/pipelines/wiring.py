"""A pipeline's connections, checked against the ports that its models and functions really have."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.pipelines.chains import Chain, find_chains
from inferlane_schemas.pipelines.graph import Graph, Node, Ref, contract
from inferlane_schemas.wire.common import ANY, PIPELINE, TRANSFORM
from inferlane_schemas.wire.detection import CANNOT_DETECT, DETECTIONS, NO_KIND, asked_by, class_numbers
from inferlane_schemas.wire.model_info import ModelInfo, Port
from inferlane_schemas.wire.sizes import describe
from inferlane_schemas.wire.text import TEXT, as_text_model

# The type of each value that the pipeline uses, as far as it is known.
Types = dict[Ref, Port]


@dataclass(frozen=True)
class Wiring:
    """A checked pipeline. Ports that the configuration gave by position, or left out, now have names."""

    info: ModelInfo
    inputs: dict[str, dict[str, Ref]]
    outputs: dict[str, Ref]
    types: Types
    # For each node with state, its site; or for a nested pipeline, what the sites inside it begin with.
    sites: dict[str, str]
    # By their first nodes.
    chains: dict[str, Chain]


def wire(graph: Graph, infos: Mapping[str, ModelInfo]) -> Wiring:
    """Check a pipeline against `infos`, which describes each node's target. Raises SetupError."""
    types: Types = {}
    inputs: dict[str, dict[str, Ref]] = {}
    used = {node.name: _as_used(node, infos[node.target]) for node in graph.nodes.values()}
    for node in graph.nodes.values():
        info, mapped = used[node.name], inputs.setdefault(node.name, {})
        if fault := _detect_fault(node, info):
            raise graph.fault(f"model {quoted(node.target)} {CANNOT_DETECT}: {fault}", node.name)
        if info.text and info.text.refusal and _takes_text(node, info):
            raise graph.fault(f"model {quoted(node.target)} takes no text: {info.text.refusal}", node.name)
        for given, ref in node.inputs.items():
            port = _find(given, info.inputs)
            where = _input(port.name if port else given)
            if not port:
                raise graph.fault(f"there is no such input; {_advice(given, info.inputs)}", node.name, where)
            if port.name in mapped:
                raise graph.fault("it is mapped twice, by name and by position", node.name, where)
            mapped[port.name] = _source(graph, ref, used, types, node.name, where)
            if fault := _fit_fault(node, info, port, mapped[port.name], types):
                raise graph.fault(fault, node.name, where)
        for port in info.inputs:
            if not port.optional and port.name not in mapped:
                advice = "add it to the node's inputs"
                if node.config.function and port.name in ("state", "request"):
                    advice = f"set {port.name} = true, or {advice}"
                raise graph.fault(f"nothing is mapped to it; {advice}", node.name, _input(port.name))
    outputs = {
        name: _source(graph, ref, used, types, None, f"output {quoted(name)}")
        for name, ref in graph.outputs.items()
    }

    def port_of(name: str, ref: Ref) -> Port:
        known = types.get(ref) or Port(name, ANY, None)
        shape = None if not ref.node and name in graph.config.windows else known.shape
        return Port(name, known.dtype, shape, listed=known.listed or bool(graph.scope_of(ref)))

    sites = {name: _site(graph, node) for name, node in graph.nodes.items() if infos[node.target].stateful}
    inner = {name: sites_of(infos[graph.nodes[name].target]) for name in sites}
    labels, detector = _classes(graph, infos, outputs)
    info = ModelInfo(
        name=graph.name,
        version=_version(graph, infos),
        provider=PIPELINE,
        inputs=tuple(port_of(name, Ref("", name)) for name in graph.config.inputs),
        outputs=tuple(port_of(name, ref) for name, ref in outputs.items()),
        batched=False,
        batching_reason="each of its models batches for itself",
        max_batch=1,
        row_input=None,
        labels=labels,
        detector=detector,
        stateful=bool(sites),
        windowed=bool(graph.config.windows),
        state_nodes=tuple(site + each for name, site in sites.items() for each in inner[name]),
    )
    return Wiring(info, inputs, outputs, types, sites, find_chains(graph, inputs, outputs, infos))


def _version(graph: Graph, infos: Mapping[str, ModelInfo]) -> str:
    """A hash of all that decides its answers. Where and how often its nodes run does not."""
    nodes = [
        (name, node.inputs, contract(node.config, ()), node.config.detect)
        for name, node in graph.nodes.items()
    ]
    used = (name for node in graph.nodes.values() for name in (node.target, *node.config.calls))
    versions = [infos[name].version for name in used if name in infos]
    return hashlib.sha256(repr((nodes, versions, graph.outputs, graph.config.windows)).encode()).hexdigest()[
        :12
    ]


def _detect_fault(node: Node, info: ModelInfo) -> str | None:
    if not (detect := asked_by(node.config.detect)):
        return None
    try:
        # A note may say that the model has more labels than a description can hold.
        class_numbers(() if info.notes and not info.labels else detect.classes or (), info.labels)
    except ValueError as error:
        return str(error)
    return None if detect.kind or info.detector else NO_KIND


def _takes_text(node: Node, info: ModelInfo) -> bool:
    """Whether a node maps `text`, or gives by position too few inputs for the graph's own."""
    is_short = len(node.inputs) < sum(not port.optional for port in info.inputs)
    maps_text = TEXT in node.inputs and not _find(TEXT, info.inputs)
    return maps_text or (is_short and all(map(str.isdigit, node.inputs)))


def _as_used(node: Node, info: ModelInfo) -> ModelInfo:
    """The ports that a node's target has for it."""
    if node.config.detect:
        return replace(info, outputs=DETECTIONS)
    return as_text_model(info) if info.text and not info.text.refusal and _takes_text(node, info) else info


def _classes(
    graph: Graph, infos: Mapping[str, ModelInfo], outputs: Mapping[str, Ref]
) -> tuple[tuple[str, ...], str]:
    """The labels and the kind of the detector whose classes are the pipeline's output `index`."""
    if (ref := outputs.get("index")) and ref.node and ref.port == "index":
        node = graph.nodes[ref.node]
        info, detect = infos[node.target], asked_by(node.config.detect)
        if detect or (node.config.pipeline and info.detector):
            return info.labels, (detect and detect.kind) or info.detector
    return (), ""


def sites_of(info: ModelInfo) -> tuple[str, ...]:
    """The names under which a stream keeps the state of a model, function or pipeline that has any."""
    return info.state_nodes or ("",)


def _site(graph: Graph, node: Node) -> str:
    """A site names what the node runs, so that no other model or function is ever given its state."""
    if node.scope:
        advice = f"gather the members of {quoted(node.scope[-1])} first"
        raise graph.fault(f"it has state, so it must run once for each request; {advice}", node.name)
    if graph.config.join:
        raise graph.fault("it has state, which belongs to one stream, and a join has several", node.name)
    return f"{node.name}/" if node.config.pipeline else f"{node.name}: {node.config.function or node.target}"


def wire_all(graphs: Mapping[str, Graph], infos: Mapping[str, ModelInfo]) -> dict[str, ModelInfo]:
    """Each pipeline's description. Raises SetupError unless all fit these models and functions."""
    known = dict(infos)
    for name, graph in graphs.items():
        known[name] = wire(graph, known).info
    return {name: known[name] for name in graphs}


def takes_all_of(new: Port, old: Port) -> bool:
    """Whether every tensor that fits the old input fits the new one."""
    if new.dtype not in (ANY, old.dtype):
        return False
    if new.shape is None or old.shape is None:
        return new.shape is None
    sizes = zip(new.shape, old.shape, strict=False)
    return len(new.shape) == len(old.shape) and all(isinstance(a, str) or a == b for a, b in sizes)


def ports_of(info: ModelInfo) -> Hashable:
    """Equal for two models that take the same requests and give the same outputs. Axis names do not count."""

    def plain(port: Port) -> Hashable:
        shape = port.shape and tuple(size if isinstance(size, int) else "" for size in port.shape)
        return port.name, port.dtype, shape, port.optional, port.listed

    inputs, outputs = tuple(map(plain, info.inputs)), tuple(map(plain, info.outputs))
    text = info.text and not info.text.refusal and (info.text.output, info.text.dimensions)
    return inputs, outputs, info.stateful, info.state_nodes, bool(info.detector), text or None


def _input(name: str) -> str:
    return f"input {quoted(name)}"


def _find(given: str, ports: Sequence[Port]) -> Port | None:
    by_position = {str(position): port for position, port in enumerate(ports)}
    return next((port for port in ports if port.name == given), by_position.get(given))


def _advice(given: str, ports: Sequence[Port]) -> str:
    return choices(given, [port.name for port in ports]) if ports else "it has none"


def _source(
    graph: Graph, ref: Ref, used: Mapping[str, ModelInfo], types: Types, node: str | None, where: str
) -> Ref:
    if not ref.node:
        return ref
    source = graph.nodes[ref.node]
    ports = used[source.name].outputs
    port = ports[0] if not ref.port and len(ports) == 1 else _find(ref.port, ports)
    if not port and ref.port == TRANSFORM and source.config.model:
        port = Port(TRANSFORM, "int32", ("N", 8))
    if not port:
        what = f"has no output {quoted(ref.port)}" if ref.port else f"has {len(ports)} outputs, so name one"
        would_detect = used[source.name].detector and not source.config.detect and _find(ref.port, DETECTIONS)
        advice = "set detect = true on it" if would_detect else _advice(ref.port, ports)
        raise graph.fault(f"node {quoted(ref.node)} {what}; {advice}", node, where)
    if port.listed and len(source.output_scope) > len(graph.nodes[node].scope if node else ()):
        raise graph.fault(
            f"{ref} is a list already, and cannot be gathered; pass it through a function", node, where
        )
    types[Ref(ref.node, port.name)] = port
    return Ref(ref.node, port.name)


def _fit_fault(node: Node, info: ModelInfo, port: Port, ref: Ref, types: Types) -> str | None:
    """Why `ref` cannot feed this input. A value whose type is not yet known takes on the input's."""
    got = types.get(ref)
    if got and got.listed and not node.config.function:
        return f"{ref} is a list, which only a function can take"
    if port.dtype == ANY:
        return None
    shape = port.shape
    if shape and info.batched:
        # A batched model takes any number of rows, whatever it was exported for.
        row_axis = dict(info.other_row_axes).get(port.name, 0)
        shape = (*shape[:row_axis], "N", *shape[row_axis + 1 :])
    if got is None:
        types[ref] = Port(port.name, port.dtype, shape)
        return None
    # One frame can be prepared differently for each model that takes it.
    if got.dtype == ANY or (not ref.node and len(got.shape or ()) == len(port.shape or ()) == 4):
        return None
    if got.dtype != port.dtype or _differ(got.shape, shape):
        expected, given = describe(port.dtype, port.shape), describe(got.dtype, got.shape)
        return f"expected {expected}, but {ref} is {given}; convert it in a function node"
    return None


def _differ(a: Sequence[int | str] | None, b: Sequence[int | str] | None) -> bool:
    if a is None or b is None:
        return False
    sizes = zip(a, b, strict=False)
    return len(a) != len(b) or any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in sizes)
