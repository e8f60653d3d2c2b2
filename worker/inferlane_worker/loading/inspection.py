"""Takes all that is needed from the parsed graph, so that it can be freed before the runtime loads it."""

from dataclasses import dataclass, replace

from msgspec import structs

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.devices.executing import Traits, traits_of
from inferlane_worker.devices.saturation import needs_exact_sums
from inferlane_worker.loading.batch_safety.free_axis import free_batch_axis
from inferlane_worker.loading.batch_safety.verdict import Hints, judge
from inferlane_worker.models.files.constants import write_constants
from inferlane_worker.models.files.ports import declared_outputs, input_ports
from inferlane_worker.models.files.protos import ModelProto
from inferlane_worker.models.files.reading import Source, metadata_of, read_model
from inferlane_worker.models.files.side_files import SideFile, read_side_files, version_with
from inferlane_worker.models.files.zipmap import remove_zipmaps
from inferlane_worker.models.signature import spatial_axes
from inferlane_worker.models.state.tables import check_names
from inferlane_worker.models.verdict import Verdict


@dataclass(frozen=True)
class Inspection:
    # With the graph as it will be served.
    source: Source
    inputs: tuple[Port, ...]
    outputs: dict[str, Port]
    # From the graph alone, before any trial. With `free_batch_axis` or state, it is judged even if batching
    # is off, since both need to know where the rows are.
    verdict: Verdict
    traits: Traits
    metadata: dict[str, str]
    side_files: dict[str, SideFile]
    # With `free_batch_axis`: the graph as it was exported, and its number of rows.
    exported: tuple[Source, int] | None = None


def inspect_model(config: ModelConfig) -> Inspection:
    source, proto = read_model(config.path)
    metadata, side_files = metadata_of(proto), read_side_files(config.path)
    version = version_with(source.version, side_files)
    source = replace(source, version=version, exact_sums=needs_exact_sums(proto))
    had_zipmaps = remove_zipmaps(proto)
    declared = input_ports(proto)
    check_names(config, declared, [output.name for output in proto.graph.output])
    write_constants(proto, declared, config.constants)
    if had_zipmaps or config.constants:
        source = replace(source, data=proto.SerializeToString())
    inputs, outputs = _inputs(proto, config), declared_outputs(proto)
    if config.image_sizes and not any(spatial_axes(p) for p in inputs if p.name not in config.state):
        raise SetupError("image_sizes is set, but no input has a free height and width; remove it")
    verdict, exported = Verdict(False, 'batching = "off"'), None
    if config.batching != "off" or config.free_batch_axis or config.state or config.context:
        proto = _inlined(proto)
        hints = Hints(config.batching == "on", config.row_axis, config.state, config.context)
        verdict = judge(proto, inputs, hints)
        if config.free_batch_axis and not _is_free(inputs, verdict):
            if not verdict.fixed_rows:
                raise SetupError(f"its batch axis cannot be freed: {verdict.reason}; remove free_batch_axis")
            exported = (source, verdict.fixed_rows)
            free_batch_axis(proto, inputs, verdict)
            source = replace(source, data=proto.SerializeToString())
            inputs, outputs = _inputs(proto, config), declared_outputs(proto)
            reason = verdict.reason.replace("; exported for", "; freed from")
            verdict = replace(verdict, reason=reason, fixed_rows=None)
    return Inspection(source, inputs, outputs, verdict, traits_of(proto), metadata, side_files, exported)


def _inputs(proto: ModelProto, config: ModelConfig) -> tuple[Port, ...]:
    """An input with state or context is always fed, even if the graph has a default for it."""
    fed = {*config.state, *config.context}
    return tuple(structs.replace(p, optional=False) if p.name in fed else p for p in input_ports(proto))


def _is_free(inputs: tuple[Port, ...], verdict: Verdict) -> bool:
    """Whether there is no fixed batch to free."""
    if verdict.batched:
        return verdict.fixed_rows is None
    return not any(isinstance(port.shape[0], int) for port in inputs[:1] if port.shape)


def _inlined(proto: ModelProto) -> ModelProto:
    if not proto.functions:
        return proto
    # Slow to import, and few models have functions.
    from onnx import inliner

    try:
        return inliner.inline_local_functions(proto)
    except Exception:
        # The calls then stay in the graph as unknown operators, and the runtime reports any real fault.
        return proto
