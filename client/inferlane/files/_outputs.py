"""Results to files. Names come from users and models, so each is escaped to stay in its folder."""

import hashlib
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec
import numpy as np

from inferlane.transform import Transform
from inferlane_schemas.arrays.tensors import Array, pack

OutputFormat = Literal["raw", "npy", "npz"]

_UNSAFE = re.compile(r"[^\w-]")
# Two names and a suffix must fit the 255 bytes that file systems allow.
_NAME_BYTES = 110


def write_outputs(
    folder: str | os.PathLike[str], name: str, outputs: Mapping[str, Array], format: OutputFormat = "npz"
) -> list[Path]:
    """Write `outputs` as `NAME.npz`, or by `format` as `NAME.OUTPUT.npy` or `NAME.OUTPUT.raw` for each.

    Makes `folder` if need be, replaces files of the same name, and returns the paths. Raises `OSError`, or
    `ValueError` for another format.
    """
    if format not in ("raw", "npy", "npz"):
        raise ValueError(f"cannot write {format!r}; choose from raw, npy, npz")
    folder, stem = Path(folder), safe(name)
    if format == "npz":
        # Not `numpy.savez`, for which an output called "file" is an argument.
        with created(path := folder / f"{stem}.npz") as file, zipfile.ZipFile(file, "w") as archive:
            for output, array in outputs.items():
                with archive.open(f"{output}.npy", "w", force_zip64=True) as member:
                    np.save(member, _without_objects(array))
        return [path]
    paths = [folder / f"{stem}.{safe(output)}.{format}" for output in outputs]
    for path, (output, array) in zip(paths, outputs.items(), strict=True):
        with created(path) as file:
            if format == "npy":
                np.save(file, _without_objects(array))
            else:
                file.write(pack(output, array)[1])
    return paths


def write_transforms(
    folder: str | os.PathLike[str], name: str, transforms: Mapping[str, Sequence[Transform]]
) -> Path | None:
    """Write `Result.transforms` as `NAME.transforms.json` in `folder`, and return the path.

    With no transforms, it removes any such file and returns None. Raises `OSError`.
    """
    path = Path(folder, f"{safe(name)}.transforms.json")
    if not transforms:
        path.unlink(missing_ok=True)
        return None
    with created(path) as file:
        file.write(msgspec.json.encode(dict(transforms)) + b"\n")
    return path


def safe(name: str) -> str:
    """Letters, digits, `_` and `-` stay; the rest is percent-encoded, so different names stay different."""
    escaped = _UNSAFE.sub(lambda found: "%" + found[0].encode(errors="surrogatepass").hex("%").upper(), name)
    if len(data := escaped.encode()) <= _NAME_BYTES:
        return escaped or "%"
    return f"{data[: _NAME_BYTES - 17].decode(errors='ignore')}~{hashlib.sha256(data).hexdigest()[:16]}"


def _without_objects(array: Array) -> Array:
    """Strings as numpy's own dtype, which loads without pickle."""
    return array.astype(str) if array.dtype.kind == "O" else array


@contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """A file that has its name only once it is complete, for whoever watches the folder."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
