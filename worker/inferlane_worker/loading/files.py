"""Reads a model's files, and says what is wrong with them."""

import hashlib
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from inferlane_schemas.errors import SetupError

_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = (
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras checkpoint"),
    (0, b"GGUF", "a GGUF file"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (4, b"ORTM", "in onnxruntime's own format"),
    (8, b'{"', "a safetensors file"),
)


@dataclass(frozen=True)
class Source:
    """A model's bytes, and the weight files that the runtime will read by itself."""

    data: bytes
    version: str
    weight_files: dict[Path, tuple[int, ...]]

    def check_unchanged(self) -> None:
        """After loading: the version must name the weights that were really read."""
        for path, stamp in self.weight_files.items():
            if _stamp(path) != stamp:
                raise SetupError(f"{path} changed while it was being loaded; wait until the copy has ended")


def read_model(path: Path) -> tuple[Source, ModelProto]:
    data = _read(path)
    proto = _parse(path, data)
    digest = hashlib.sha256(data)
    stamps = {}
    for file, needed in _weight_files(path, proto).items():
        if not file.resolve().is_relative_to(path.parent.resolve()) and not path.is_symlink():
            raise SetupError(f"{path} keeps weights in {file}, outside its folder; copy them beside it")
        stamps[file] = _stamp(file)
        try:
            if not file.is_file():
                raise SetupError(f"{path} keeps its weights in {file}, which is missing; copy that file too")
            with file.open("rb") as stream:
                _check_not_pointer(file, stream.peek(len(_LFS_POINTER)))
                if (size := file.stat().st_size) < needed:
                    raise SetupError(f"{file} has {size} bytes but the model needs {needed}; copy it again")
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        except OSError as error:
            raise SetupError(f"cannot read {file}: {error.strerror}; check its permissions") from None
    return Source(data, digest.hexdigest()[:12], stamps), proto


def model_files(path: Path) -> list[Path]:
    """The model file and its external weight files; only the first if it cannot be read."""
    try:
        data = _read(path)
        return [path, *(_weight_files(path, _parse(path, data)) if b"\n\x08location" in data else ())]
    except SetupError:
        return [path]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def all_nodes(proto: ModelProto) -> Iterator[NodeProto]:
    """Every node, those of subgraphs and functions included."""
    pending = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    while pending:
        yield (node := pending.pop())
        for graph in subgraphs(node):
            pending += graph.node


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            inside = min(path.glob("*.onnx"), default=None) or min(path.glob("*/*.onnx"), default=None)
            example = f", such as {inside}" if inside else ""
            raise SetupError(f"{path} is a folder; give the path of an .onnx file{example}")
        if not stat.S_ISREG(mode):
            raise SetupError(f"{path} is not a regular file; give the path of an .onnx file")
        return path.read_bytes()
    except FileNotFoundError:
        raise SetupError(f"{path} does not exist; check the path") from None
    except OSError as error:
        raise SetupError(
            f"cannot read {path}: {error.strerror}; check the path and its permissions"
        ) from None


def _check_not_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise SetupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _parse(path: Path, data: bytes) -> ModelProto:
    if not data:
        raise SetupError(f"{path} is empty; copy or export it again")
    _check_not_pointer(path, data)
    try:
        proto: ModelProto = ModelProto.FromString(data)
        if proto.graph.output and (proto.opset_import or proto.ir_version < 3):
            return proto
    except DecodeError:
        pass
    for offset, magic, kind in _OTHER_FORMATS:
        if data.startswith(magic, offset):
            raise SetupError(f"{path} is {kind}, not an ONNX model; export the model to ONNX")
    if data[:64].lstrip().startswith(b"<"):
        raise SetupError(f"{path} is a web page, not an ONNX model; download the raw file")
    raise SetupError(f"{path} is not an ONNX model, or is corrupt or partly copied; copy or export it again")


def _weight_files(path: Path, proto: ModelProto) -> dict[Path, int]:
    """Each external file, and the least size that it must have."""
    tensors = list(proto.graph.initializer)
    for node in all_nodes(proto):
        tensors += [attribute.t for attribute in node.attribute if attribute.type == attribute.TENSOR]
        tensors += [tensor for graph in subgraphs(node) for tensor in graph.initializer]
    files: dict[Path, int] = {}
    for tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            file = path.parent / str(place.get("location", "")).replace("\0", "")
            end = sum(int(place[key]) for key in ("offset", "length") if place.get(key, "").isdecimal())
            files[file] = max(files.get(file, 0), end)
    return dict(sorted(files.items()))
