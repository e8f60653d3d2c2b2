"""Files to requests, one at a time. A file that cannot be read becomes an item that says why."""

import io
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from inferlane.files._columns import RowOptions
from inferlane.files._item import Item
from inferlane.files._numbers import Mark
from inferlane.files._paths import expand
from inferlane.files._pictures import read_image, read_yuv
from inferlane.files._rows import ROW_SUFFIXES, read_rows
from inferlane.files._tensors import Shape, converted, read_numpy, read_proto, read_raw
from inferlane_schemas.arrays.tensors import DTYPES, Array
from inferlane_schemas.config.urls import scheme_of, shown
from inferlane_schemas.errors import InferenceError, SetupError, printable
from inferlane_schemas.extras import vision_extra
from inferlane_schemas.wire.common import ANY, Limits
from inferlane_schemas.wire.images import Matrix, Range, RawFormat
from inferlane_schemas.wire.model_info import Port

_IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".h264", ".h265", ".y4m")
_AUDIO = (
    *(".wav", ".wave", ".w64", ".rf64", ".bwf", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph"),
    *(".flac", ".wv", ".ape", ".mp3", ".mp2", ".ogg", ".oga", ".opus", ".spx", ".m4a", ".m4b", ".aac"),
    *(".ac3", ".eac3", ".amr", ".wma", ".mka", ".weba"),
)
_SOUNDLESS = (".npy", ".npz", ".pb", ".bin", ".raw", ".yuv", ".nv12", *_IMAGES)
_MEDIA = (*_SOUNDLESS, *_VIDEOS, *_AUDIO)
SUFFIXES = (*_MEDIA, *ROW_SUFFIXES)
# The lower bound catches a rate given in kilohertz. The upper one is the highest rate of audio hardware.
_SAMPLE_RATES = (1000, 768_000)
_TEST_INPUT = re.compile(r"input_([0-9]+)\.pb")
_FAULTS = (OSError, ValueError, MemoryError, InferenceError, SetupError)

Source = str | os.PathLike[str]


def read_inputs(
    sources: Source | Sequence[Source],
    inputs: Sequence[Mapping[str, Any]] | None = None,
    *,
    shape: Shape | None = None,
    dtype: str | None = None,
    rows: int | None = None,
    size: tuple[int, int] | None = None,
    pixel_format: RawFormat | None = None,
    matrix: Matrix = "bt601",
    range: Range = "limited",
    sample_rate: int | None = None,
    chunk: int | None = None,
    max_bytes: int = Limits().request_bytes,
    row_inputs: Sequence[Mapping[str, Any]] | None = None,
    columns: str | Sequence[str] = (),
    id_column: str | None = None,
    header: bool | None = None,
    quotes: bool | None = None,
    decimal: Mark | None = None,
    encoding: str = "utf-8",
    constants: Mapping[str, ArrayLike] | None = None,
    exclude: Collection[Source] = (),
) -> Iterator[Item]:
    """Yield an `Item` for each request, lazily and in order. A bad file gives an item with an `error`.

    Files and pages that are left out are counted in a warning on the logger `inferlane.files`.

    Args:
        sources: Files, folders, globs, or numbered patterns such as `img%03d.png`. Video may also
            come from an RTSP or HTTP URL, or from standard input as `-`. Items leave out a URL's password.
        inputs: The model's inputs, as `Client.status` lists them: each has a `name`, `dtype` and `shape`.
        shape: The shape of .bin and .raw files, if not the model's. One axis may be a name or -1.
        dtype: The type of .bin and .raw files, if not the model's. Other tensor files are converted to it.
        rows: Split tensors into requests of at most this many rows.
        size: The (width, height) of raw video. `pixel_format`, `matrix` and `range` are as for a `Frame`.
        sample_rate: Resample audio to this many samples a second.
        chunk: Split audio into requests of this many samples. Zeros fill up each file's last request.
            With `chunk` or `sample_rate`, only sound is read, that of video files included.
        max_bytes: The largest request to make of audio. The default is a broker's default limit.
        row_inputs: The inputs that text, CSV and JSON Lines files fill, if they are not `inputs`.
        columns: The columns of a CSV or JSON Lines file that feed the model, in order. By default, those
            named after the model's inputs, or else all but `id_column`.
        id_column: The column that gives each item's `id`.
        header: Whether a CSV file has a header, for a file that does not show it.
        quotes: Whether a CSV or TSV file's cells may be quoted. With False, quotes are part of the text.
        decimal: The decimal mark, "." or ",", for a file that does not show it.
        encoding: Of text, CSV and JSON Lines files.
        constants: Inputs that are added to each row of such a file, such as a reranker's query.
        exclude: Files to leave out of a folder, a glob or a numbered pattern.

    Raises `ValueError` if `rows`, `sample_rate`, `chunk`, `decimal`, `encoding` or `inputs` is invalid.
    """
    if rows is not None and rows < 1:
        raise ValueError(f"rows must be at least 1, got {rows}")
    _check_audio_options(sample_rate, chunk, max_bytes)
    sound_only = sample_rate is not None or chunk is not None
    check_text_options(decimal, encoding)
    try:
        ports = _required(inputs)
        row_ports = ports if row_inputs is None else _required(row_inputs)
    except msgspec.ValidationError as error:
        raise ValueError(f"inputs must be a list of dicts with name, dtype and shape: {error}") from None
    fixed = {name: np.asarray(value) for name, value in (constants or {}).items()}
    row_options = RowOptions(
        [port for port in row_ports if port.name not in fixed],
        [columns] if isinstance(columns, str) else columns,
        id_column,
        header,
        quotes,
        decimal,
        encoding,
        fixed,
    )

    def read(path: Path) -> Iterator[Item]:
        suffix = path.suffix.lower()
        if sound_only and (suffix in _SOUNDLESS or suffix in ROW_SUFFIXES or path.is_dir()):
            raise ValueError("a sample rate or a chunk size is for audio; send other files without them")
        if sound_only or suffix in _AUDIO:
            with vision_extra("reading audio"):
                from inferlane.files._audio import read_audio
            yield from read_audio(path, sample_rate and int(sample_rate), chunk and int(chunk), max_bytes)
        elif path.is_dir():
            yield from _tensor_items(path, _read_test_set(path, ports), ports, rows, dtype)
        elif suffix in (".npy", ".npz"):
            yield from _tensor_items(path, read_numpy(path), ports, rows, dtype)
        elif suffix == ".pb":
            yield from _tensor_items(path, {"": read_proto(path)[1]}, ports, rows, dtype)
        elif suffix in (".bin", ".raw"):
            array = read_raw(path, _only(ports), shape, dtype)
            yield from _tensor_items(path, {"": array}, ports, rows, dtype)
        elif suffix in ROW_SUFFIXES:
            yield from read_rows(path, row_options)
        elif suffix in _IMAGES:
            yield Item(str(path), read_image(path))
        elif suffix in _VIDEOS:
            with vision_extra("reading video"):
                from inferlane.files._video import read_video
            yield from read_video(path)
        elif suffix in (".yuv", ".nv12"):
            format = pixel_format or ("nv12" if suffix == ".nv12" else "i420")
            for index, frame in enumerate(read_yuv(path, size, format, matrix, range)):
                yield Item(f"{path}#{index}", frame)
        else:
            raise ValueError(f"the suffix does not say what the file holds; use one of {' '.join(SUFFIXES)}")

    for entry in [sources] if isinstance(sources, str | os.PathLike) else sources:
        source = os.fspath(entry)
        if entry == "-" or scheme_of(source):
            yield from _read_piped(source, sound_only)
            continue
        try:
            paths = paths_of(source, sound_only, bool(columns or id_column or fixed), [*map(Path, exclude)])
        except _FAULTS as error:
            yield unlisted(source, error)
            continue
        for path in paths:
            try:
                yield from read(path)
            except _FAULTS as error:
                yield _failed(str(path), error)


def unlisted(source: str, error: Exception) -> Item:
    """The item for a source that `paths_of` refused."""
    # A mistyped URL is taken for a path.
    return _failed(shown(source) if re.search(":.*[@=]", source) else source, error)


def _required(inputs: Sequence[Mapping[str, Any]] | None) -> list[Port]:
    return [port for port in msgspec.convert(inputs or (), list[Port]) if not port.optional]


def paths_of(source: str, sound_only: bool, rows_first: bool, exclude: Collection[Path]) -> list[Path]:
    """What is read for one source that is not a URL. Raises OSError or ValueError.

    A text file beside images or tensors is most likely their labels or notes, so a folder's files of rows
    are read only if it holds nothing else to send, or with `rows_first`.
    """
    if (Path(source) / "input_0.pb").is_file():
        return [Path(source)]
    if sound_only:
        return expand(source, [(*_AUDIO, *_VIDEOS)], "audio or video", exclude)
    preferred = [ROW_SUFFIXES, _MEDIA] if rows_first else [_MEDIA, ROW_SUFFIXES]
    return expand(source, preferred, "tensor, image, video, audio or text", exclude)


def check_text_options(decimal: str | None, encoding: str) -> None:
    """Raises ValueError."""
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", got {decimal!r}')
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise ValueError(f"no encoding is called {encoding!r}; try utf-8, utf-16 or cp1252") from None


def _read_piped(source: str, sound_only: bool) -> Iterator[Item]:
    name, url = ("stdin", None) if source == "-" else (shown(source), source)
    try:
        if sound_only:
            raise ValueError("only video is read from a URL or standard input; save the sound as a file")
        with vision_extra("reading video"):
            from inferlane.files._video import read_piped_video
        yield from read_piped_video(name, url)
    except _FAULTS as error:
        yield _failed(name, error)


def _check_audio_options(sample_rate: int | None, chunk: int | None, max_bytes: int) -> None:
    lowest, highest = _SAMPLE_RATES
    if sample_rate is not None and not _is_whole_within(sample_rate, lowest, highest):
        raise ValueError(
            f"sample_rate must be a whole number from {lowest} to {highest} Hz, got {sample_rate}"
        )
    if chunk is not None and not _is_whole_within(chunk, 1, most := max_bytes // 4):
        raise ValueError(f"chunk must be a whole number from 1 to {most} samples, got {chunk}")


def _is_whole_within(value: object, lowest: int, highest: int) -> bool:
    return isinstance(value, Integral) and lowest <= int(value) <= highest


def _failed(source: str, error: Exception) -> Item:
    if isinstance(error, InferenceError):
        return Item(source, error=error.message)
    return Item(source, error=printable((isinstance(error, OSError) and error.strerror) or str(error)))


def _only(ports: Sequence[Port]) -> Port | None:
    if len(ports) > 1:
        names = ", ".join(port.name for port in ports)
        raise ValueError(f"the file holds one tensor, but the model takes {names}; put them in one .npz file")
    return ports[0] if ports else None


def _read_test_set(folder: Path, ports: Sequence[Port]) -> dict[str, Array]:
    """An ONNX test data set: input_0.pb, input_1.pb and so on make one request."""
    files = {int(found[1]): path for path in folder.iterdir() if (found := _TEST_INPUT.fullmatch(path.name))}
    known = [port.name for port in ports]
    arrays = {}
    for position, path in sorted(files.items()):
        name, array = read_proto(path)
        if name not in known and position < len(known):
            name = known[position]
        if name in arrays:
            raise ValueError(f"{path.name} has no name of its own, and the model has no input {position}")
        arrays[name] = array
    return arrays


def _tensor_items(
    path: Path, arrays: dict[str, Array], ports: Sequence[Port], rows: int | None, dtype: str | None
) -> Iterator[Item]:
    by_name = {"": _only(ports)} if "" in arrays else {port.name: port for port in ports}
    arrays = {name: _with_batch_axis(array, by_name.get(name)) for name, array in arrays.items()}
    # Each part is converted when its turn comes, so a mapped file is never in memory as a whole.
    for source, part in _parts(path, arrays, rows):
        try:
            feed = {name: _as_dtype(array, dtype, by_name.get(name)) for name, array in part.items()}
        except ValueError as error:
            yield _failed(source, error)
        else:
            yield Item(source, feed.get("", feed))


def _parts(path: Path, arrays: dict[str, Array], rows: int | None) -> Iterator[tuple[str, dict[str, Array]]]:
    counts = {len(array) if array.ndim else 0 for array in arrays.values()}
    if rows is None or max(counts) <= rows:
        yield str(path), arrays
        return
    if len(counts) > 1:
        raise ValueError(f"cannot split tensors with {' and '.join(map(str, sorted(counts)))} rows")
    for first in range(0, max(counts), rows):
        yield f"{path}#{first}", {name: array[first : first + rows] for name, array in arrays.items()}


def _as_dtype(array: Array, dtype: str | None, port: Port | None) -> Array:
    """An array for an input of another type, such as token ids beside floats, stays as it is."""
    if dtype is None or (dtype in DTYPES and port and port.dtype not in (dtype, ANY)):
        return array
    return converted(array, dtype)


def _with_batch_axis(array: Array, port: Port | None) -> Array:
    """A tensor that is exactly one row of the input gains the axis that it lacks."""
    if not port or not port.shape or array.ndim != len(port.shape) - 1:
        return array
    pairs = zip(port.shape, (1, *array.shape), strict=True)
    return array[None] if all(isinstance(wanted, str) or wanted == size for wanted, size in pairs) else array
