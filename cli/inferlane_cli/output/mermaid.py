"""A pipeline as a Mermaid flowchart."""

from collections.abc import Mapping

from inferlane_schemas.pipelines.graph import Graph, Ref
from inferlane_schemas.pipelines.wiring import Wiring
from inferlane_schemas.wire.common import ANY
from inferlane_schemas.wire.model_info import ModelInfo, Port
from inferlane_schemas.wire.sizes import describe


def _label(*lines: str) -> str:
    """Quoted, with all that Mermaid or HTML could read as syntax written as a character code."""
    safe = (
        "".join(c if c.isalnum() or c in " _-.,:[]/?" else f"#{ord(c)};" for c in line)
        for line in lines
        if line
    )
    return f'"{"<br>".join(safe)}"'


def _type(port: Port | None) -> str:
    return describe(port.dtype, port.shape) if port and port.dtype != ANY else ""


def flowchart(
    graph: Graph, wiring: Wiring, infos: Mapping[str, ModelInfo], devices: Mapping[str, list[str]]
) -> str:
    ids = {name: f"n{index}" for index, name in enumerate([*graph.config.inputs, *graph.nodes])}
    lines = [f"%% pipeline {_label(graph.name)}", "flowchart LR"]
    lines += (f"  {ids[name]}([{_label(name)}])" for name in graph.config.inputs)

    def edge(ref: Ref, port: Port | None, name: str, target: str) -> str:
        # Dotted where there is one value for each member of a fan-out.
        arrow = "-.->" if graph.scope_of(ref) else "-->"
        shown = _type(port) or _type(wiring.types.get(ref))
        ports = name if ref.port == name else f"{ref.port} to {name}"
        return f"  {ids[ref.node or ref.port]} {arrow}|{_label(ports, shown)}| {target}"

    for node in graph.nodes.values():
        config = node.config
        kind = (
            f"function {config.function}"
            if config.function
            else f"{'model' if config.model else 'pipeline'} {node.target}"
        )
        lines.append(
            f"  {ids[node.name]}[{_label(node.name, kind, ', '.join(devices.get(node.target, ())))}]"
        )
        ports = {port.name: port for port in infos[node.target].inputs}
        lines += (
            edge(ref, ports[name], name, ids[node.name]) for name, ref in wiring.inputs[node.name].items()
        )
    for index, (name, ref) in enumerate(wiring.outputs.items()):
        lines += (f"  o{index}([{_label(name)}])", edge(ref, None, name, f"o{index}"))
    return "\n".join(lines)
