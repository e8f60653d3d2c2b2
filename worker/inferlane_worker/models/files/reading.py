"""Reads a model's files, and says what is wrong with them."""

import hashlib
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from inferlane_schemas.errors import SetupError, printable
from inferlane_worker.models.files.protos import GraphProto, ModelProto, NodeProto, TensorProto
from inferlane_worker.models.files.side_files import side_paths

_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = (
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras checkpoint"),
    (0, b"GGUF", "a GGUF file"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (4, b"ORTM", "in onnxruntime's own format"),
    (8, b'{"', "a safetensors file"),
)
# External tensors up to this size move into the graph, where the rules of `batch_safety` can read them.
_INLINE_BYTES = 256 << 10


@dataclass(frozen=True)
class Source:
    """A model's files, read once.

    The runtime would map external weights, and overwriting such a file would then change the answers of
    the running model, or kill it. So it is given their bytes instead.
    """

    data: bytes
    # By the name that the graph has for each file.
    weights: dict[str, bytes]
    version: str
    # Its 8-bit sums would saturate on this CPU, unless the runtime is asked for exact ones.
    exact_sums: bool = False


def read_model(path: Path) -> tuple[Source, ModelProto]:
    data = _read(path)
    proto = _parse(path, data)
    digest = hashlib.sha256(data)
    weights: dict[str, bytes] = {}
    for tensor, nested in (external := _external_tensors(proto)):
        location, start, stop = _place(tensor)
        if location not in weights:
            weights[location] = _read_weights(path, location)
            digest.update(weights[location])
        content = memoryview(weights[location])
        if len(content) < (needed := stop or start):
            file = path.parent / location
            raise SetupError(f"{file} has {len(content)} bytes but the model needs {needed}; copy it again")
        # The runtime takes weights from memory only for the main graph's initializers.
        if nested or len(content[start:stop]) <= _INLINE_BYTES:
            _inline(tensor, content[start:stop])
    return Source(proto.SerializeToString() if external else data, weights, digest.hexdigest()[:12]), proto


def with_weights(source: Source) -> ModelProto:
    """The graph with all of its weights inside."""
    proto: ModelProto = ModelProto.FromString(source.data)
    for tensor, _ in _external_tensors(proto):
        location, start, stop = _place(tensor)
        _inline(tensor, memoryview(source.weights[location])[start:stop])
    return proto


def _inline(tensor: TensorProto, content: memoryview) -> None:
    tensor.raw_data = bytes(content)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def model_files(path: Path) -> list[Path]:
    """The model file, its external weights if it can be read, and the side files, which need not exist."""
    try:
        data = _read(path)
        external = _external_tensors(_parse(path, data)) if b"\n\x08location" in data else []
    except SetupError:
        external = []
    return [path, *sorted({path.parent / _place(tensor)[0] for tensor, _ in external}), *side_paths(path)]


def metadata_of(proto: ModelProto) -> dict[str, str]:
    def text(value: str | bytes) -> str:
        # protobuf gives bytes for a string that is not UTF-8.
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {text(entry.key): text(entry.value) for entry in proto.metadata_props}


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def all_nodes(proto: ModelProto) -> Iterator[NodeProto]:
    """Every node, those of subgraphs and functions included."""
    pending = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    while pending:
        yield (node := pending.pop())
        for graph in subgraphs(node):
            pending += graph.node


def _read(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            inside = min(path.glob("*.onnx"), default=None) or min(path.glob("*/*.onnx"), default=None)
            example = f", such as {inside}" if inside else ""
            raise SetupError(f"{path} is a folder; give the path of an .onnx file{example}")
        if not stat.S_ISREG(mode):
            raise SetupError(f"{path} is not a regular file; give the path of an .onnx file")
        data = path.read_bytes()
    except FileNotFoundError:
        raise SetupError(f"{path} does not exist; check the path") from None
    except OSError as error:
        raise SetupError(
            f"cannot read {path}: {error.strerror}; check the path and its permissions"
        ) from None
    if data.startswith(_LFS_POINTER):
        raise SetupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return data


def _parse(path: Path, data: bytes) -> ModelProto:
    if not data:
        raise SetupError(f"{path} is empty; copy or export it again")
    with suppress(DecodeError):
        proto: ModelProto = ModelProto.FromString(data)
        if proto.graph.output and (proto.opset_import or proto.ir_version < 3):
            return proto
    for offset, magic, kind in _OTHER_FORMATS:
        if data.startswith(magic, offset):
            raise SetupError(f"{path} is {kind}, not an ONNX model; export the model to ONNX")
    if data[:64].lstrip().startswith(b"<"):
        raise SetupError(f"{path} is a web page, not an ONNX model; download the raw file")
    raise SetupError(f"{path} is not an ONNX model, or is corrupt or partly copied; copy or export it again")


def _external_tensors(proto: ModelProto) -> list[tuple[TensorProto, bool]]:
    """Each tensor that is stored in another file, and whether it lies inside a node."""
    tensors = [(tensor, False) for tensor in proto.graph.initializer]
    for node in all_nodes(proto):
        tensors += [(attribute.t, True) for attribute in node.attribute if attribute.type == attribute.TENSOR]
        tensors += [(tensor, True) for graph in subgraphs(node) for tensor in graph.initializer]
    return [(tensor, nested) for tensor, nested in tensors if tensor.data_location == TensorProto.EXTERNAL]


def _place(tensor: TensorProto) -> tuple[str, int, int | None]:
    """The file that holds a tensor, and where in it the tensor starts and stops."""
    entries = {entry.key: str(entry.value) for entry in tensor.external_data}
    start, length = (
        int(text) if (text := entries.get(key, "")).isdecimal() else None for key in ("offset", "length")
    )
    stop = None if length is None else (start or 0) + length
    return printable(entries.get("location", "")), start or 0, stop


def _read_weights(path: Path, location: str) -> bytes:
    file = path.parent / location
    # In a download cache, the model and its weights are both symlinks into one other folder.
    homes = (path.parent.resolve(), path.resolve().parent)
    if not any(map(file.resolve().is_relative_to, homes)):
        raise SetupError(f"{path} keeps its weights in {file}, outside its folder; copy them beside it")
    if not file.is_file():
        raise SetupError(f"{path} keeps its weights in {file}, which is missing; copy that file too")
    return _read(file)
