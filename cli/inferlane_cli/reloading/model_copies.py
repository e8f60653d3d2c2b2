"""Private copies of the model files that are in service, from which every later worker loads.

A model file that is later broken or deleted therefore cannot stop a replacement worker from starting. Each
copy is also held open, so that it can be rewritten if a cleaner of temporary folders deletes it.
"""

import io
import os
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_schemas.config.tables import ModelConfig
from inferlane_worker.assignment import Loaded, stamp

_CHUNK_BYTES = 4 << 20


class Changed(Exception):
    """The files are no longer those that were loaded."""


class ModelCopy:
    def __init__(self, loaded: Loaded, folder: PrivateFolder, label: str) -> None:
        """Raises OSError or Changed."""
        self._folder = folder
        self._root = folder.path / label
        self._model = loaded.files[0]
        self._lock = threading.Lock()
        self._files: dict[Path, BinaryIO] = {}
        with ExitStack() as undo:
            undo.callback(self.remove)
            for original, mark in zip(loaded.files, loaded.stamp, strict=True):
                if mark and original.is_file():
                    with original.open("rb") as source:
                        self._write(self._mirrored(original), source)
                elif os.path.lexists(original):
                    # The original is a broken symlink. An empty copy likewise makes the model refuse frames.
                    self._write(self._mirrored(original), io.BytesIO())
            if stamp(loaded.files) != loaded.stamp:
                raise Changed
            undo.pop_all()

    def pointed_to(self, config: ModelConfig) -> ModelConfig:
        """The model's table, with the paths of the copies."""
        labels = config.labels and self._mirrored(config.labels)
        return replace(config, path=self._mirrored(self._model), labels=labels)

    def _mirrored(self, original: Path) -> Path:
        """The whole path is mirrored, since a model finds its other files by their relative paths."""
        return self._root.joinpath(*Path(os.path.normpath(original.absolute())).parts[1:])

    def _write(self, path: Path, source: BinaryIO) -> None:
        self._folder.ensure()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        with ExitStack() as undo:
            undo.callback(draft.unlink, missing_ok=True)
            copy = undo.enter_context(draft.open("w+b"))
            shutil.copyfileobj(source, copy, _CHUNK_BYTES)
            copy.flush()
            draft.rename(path)
            undo.pop_all()
        self._files[path] = copy

    def restore(self) -> None:
        """Raises OSError."""
        with self._lock:
            for path, file in list(self._files.items()):
                if not os.fstat(file.fileno()).st_nlink:
                    file.seek(0)
                    self._write(path, file)
                    file.close()

    def remove(self) -> None:
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()
            shutil.rmtree(self._root, ignore_errors=True)
