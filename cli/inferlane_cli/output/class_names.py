"""The names that `--top` and `--detect` print: those of `--labels`, or else the model's own."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from inferlane import Client, InferenceError, Result
from inferlane_schemas.arrays.topk import NO_LABELS, declared_classes
from inferlane_schemas.detection.layouts import fits_classes
from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_schemas.labels import read_label_file
from inferlane_schemas.wire.model_info import ModelInfo

_STATUS_TIMEOUT_S = 3.0


class ClassNames:
    """Raises SetupError for a label file that cannot be read, or that does not fit the model."""

    def __init__(self, path: Path | None) -> None:
        try:
            with _refusing():
                self._file = read_label_file(path) if path else None
        except OSError as error:
            raise SetupError(f"cannot read labels {path}: {error.strerror}") from None
        self._client: Client | None = None
        self._model: str | None = None
        self._info: ModelInfo | None = None
        self._warned: set[str] = set()
        self._described = lru_cache(maxsize=1024)(self._describe)

    def use_client(self, client: Client, model: str | None = None) -> None:
        """Look models up through this client. Without `model`, each result's stream gives the model."""
        self._client, self._model = client, model

    def remember(self, info: ModelInfo) -> None:
        """Name this version's results without asking a broker, which may be away by then."""
        self._info = info

    def check(self, info: ModelInfo) -> None:
        """Refuse the label file before anything is sent, if the model declares its number of classes."""
        if self._file and (classes := declared_classes(info.outputs)) is not None:
            with _refusing():
                self._file.check_count(classes)

    def check_detector(self, info: ModelInfo, kind: str) -> None:
        """Refuse a list of names that is too long or too short for this detector's outputs."""
        file, shapes = self._file, [port.shape for port in info.outputs]
        if file and not (file.numbered or fits_classes(kind, shapes, len(file.names))):
            raise SetupError(
                f"labels {file.path} have {len(file.names)} names, which does not fit the outputs of "
                f"{quoted(info.name)}; use the labels of this model, "
                "or start each line with its class's number"
            )

    def of_boxes(self, result: Result, highest: int) -> Mapping[int, str]:
        """The names for a result's detections, whose highest class is `highest`."""
        if self._file:
            with _refusing():
                self._file.check_index(highest)
            return self._file.names
        with suppress(InferenceError):
            return self._described(result.stream, result.epoch, result.version)[1]
        return {}

    def need_all_scores(self, info: ModelInfo) -> bool:
        """Whether only this model's whole outputs can show that the names fit it."""
        return bool(self._file or info.labels) and declared_classes(info.outputs) is None

    def of(self, result: Result, classes: int | None, highest: int) -> Mapping[int, str]:
        """`classes` is the number of scores in a row, or None if the result holds only the top scores."""
        own: dict[int, str] = {}
        if classes is None or not self._file:
            # The result is still worth showing while no broker answers. The next one asks again.
            with suppress(InferenceError):
                declared, own = self._described(result.stream, result.epoch, result.version)
                classes = declared if classes is None else classes
        if not self._file:
            # A detector has labels too, but they do not name the indices of its raw output.
            return own if len(own) == classes else {}
        with _refusing():
            if classes is not None:
                self._file.check_count(classes)
            self._file.check_index(highest)
        return self._file.names

    def _describe(
        self, stream: str | None, _epoch: str, version: str | None
    ) -> tuple[int | None, dict[int, str]]:
        """The declared class count and the labels of the model that gave a result, if it is still served.

        The epoch only keys the cache: a stream may be opened again on another model.
        """
        found = (
            [self._info] if self._info and self._info.version == version else self._served(stream, version)
        )
        if len({info.labels for info in found}) != 1:
            return None, {}
        info = found[0]
        for note in () if self._file else info.notes:
            line = f"model {quoted(info.name)}: {note}; for names, give --labels a file of them"
            if note.startswith(NO_LABELS) and line not in self._warned:
                self._warned.add(line)
                print(f"warning: {printable(line)}", file=sys.stderr, flush=True)
        return declared_classes(info.outputs), dict(enumerate(info.labels))

    def _served(self, stream: str | None, version: str | None) -> list[ModelInfo]:
        assert self._client
        status = self._client.status(timeout_s=_STATUS_TIMEOUT_S)
        name = self._model or next((s["model"] for s in status["streams"] if s["name"] == stream), None)
        infos = [msgspec.convert(model["info"], ModelInfo) for model in status["models"] if model["info"]]
        # One file can be served under several names, each with labels of its own.
        same_file = [info for info in infos if info.version == version]
        return [info for info in same_file if info.name == name] or same_file


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SetupError(str(error)) from None
