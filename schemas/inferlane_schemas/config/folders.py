"""Finds the models in a folder.

A folder holds either one model or several: .onnx files and model folders side by side. One model's folder
has Triton's layout, with numbered versions, or Hugging Face's, with one main file.

Every decision rests on listings from `Scan.entries` and on config.pbtxt. `Scan.consulted` records both, so it
holds exactly the paths whose change could alter what is found.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferlane_schemas.config.triton import TritonSettings, read_triton_settings
from inferlane_schemas.errors import SetupError, quoted

_MAIN_FILE = "model.onnx"
_TRITON_CONFIG = "config.pbtxt"
_HUGGING_FACE_CONFIG = "config.json"
# Hidden entries, copies in progress, and what file systems and archivers leave behind.
_PASSED_OVER = re.compile(r"\..*|.*\.(tmp|part|partial)|lost\+found|__MACOSX", re.IGNORECASE | re.DOTALL)
# The main file and its variants, such as model_quantized.onnx and model.optimized.onnx.
_VARIANT = re.compile(r"model([._-].*)?")
# Where config.pbtxt names no backend, Triton tells the backend from the model file's name.
_OTHER_BACKENDS = {
    "model.plan": "tensorrt",
    "model.pt": "pytorch",
    "model.py": "python",
    "model.xml": "openvino",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.dali": "dali",
}
# Unlike the methods of `Path`, these never raise. Whoever opens an unreadable path reports the cause.
is_folder, _is_file = os.path.isdir, os.path.isfile


@dataclass
class Found:
    """A model's ONNX file, and what its folder says about it."""

    path: Path
    version: int | None = None
    # Keys of a `[models.NAME]` table.
    table: dict[str, Any] = field(default_factory=dict)
    note: str | None = None


def folder_name(folder: Path) -> str:
    """The folder's own name, also for `.` and `..`. A symlink keeps its own name."""
    return Path(os.path.normpath(folder.absolute())).name


def _names(paths: Iterable[Path], inside: Path) -> str:
    names = [quoted(path.relative_to(inside).as_posix()) for path in paths]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class Scan:
    """One look at some folders. Each is listed once, so that all decisions see the same state."""

    def __init__(self) -> None:
        self.consulted: list[Path] = []
        self._listings: dict[Path, dict[str, Path]] = {}

    def entries(self, folder: Path) -> dict[str, Path]:
        if folder not in self._listings:
            self.consulted.append(folder)
            try:
                paths = sorted(folder.iterdir())
            except (FileNotFoundError, NotADirectoryError):
                # It has been removed since its parent was listed.
                paths = []
            except OSError as error:
                raise SetupError(f"cannot read the folder {folder}: {error.strerror}") from None
            self._listings[folder] = {p.name: p for p in paths if not _PASSED_OVER.fullmatch(p.name)}
        return self._listings[folder]

    def members(self, folder: Path) -> list[tuple[str, Path]]:
        """The files and folders in `folder` that may each be a model, with that model's name."""
        files = [(path.stem, path) for path in self._onnx_files(folder)]
        return files + [(path.name, path) for path in self._subfolders(folder)]

    def is_one_model(self, folder: Path) -> bool:
        """Whether a folder is one model's. Raise SetupError if it could as well hold several."""
        entries = self.entries(folder)
        if _TRITON_CONFIG in entries:
            return True
        if self._has_versions(folder):
            own = self._numbered(folder)
        else:
            files = self._candidates(folder)
            variants = [path for path in files if _VARIANT.fullmatch(path.stem)]
            mains = self._main_files(folder)
            if _HUGGING_FACE_CONFIG in entries and (mains or variants or files != self._onnx_files(folder)):
                return True
            if not mains:
                return False
            own = [*variants, folder / "onnx", folder / _MAIN_FILE]
        others = [path for _, path in self.members(folder) if path not in own and self._may_be_model(path)]
        if others:
            sign = "numbered version folders" if self._has_versions(folder) else _MAIN_FILE
            raise SetupError(
                f"{folder} has {sign}, as one model's folder does, but also {_names(others, folder)}; "
                "give each model a folder or a file name of its own, or name them in a configuration file"
            )
        return True

    def model_in(self, folder: Path) -> Found | None:
        """The model in one model's folder, or None if there is no sign of one. May raise SetupError."""
        if _TRITON_CONFIG in self.entries(folder) or self._has_versions(folder):
            return self._triton_model(folder)
        files, mains = self._candidates(folder), self._main_files(folder)
        # `inferlane optimize` writes its result beside the original, which stays the model.
        originals = [path for path in files if not path.stem.endswith(".optimized")]
        if len(choice := mains or originals or files) > 1:
            raise SetupError(
                f"{folder} has {_names(choice, folder)}, and any could be the model; "
                f"keep a single {_MAIN_FILE}, or give the path of the file that you mean"
            )
        if choice:
            rest = _names((path for path in files if path != choice[0]), folder)
            note = f"serving {_names(choice, folder)} and passing over {rest}" if rest else None
            return Found(choice[0], note=note)
        if _HUGGING_FACE_CONFIG in self.entries(folder):
            raise SetupError(
                f"{folder} has {_HUGGING_FACE_CONFIG} but no .onnx file; export the model to ONNX"
            )
        return None

    def _triton_model(self, folder: Path) -> Found:
        entries, settings, note = self.entries(folder), TritonSettings(), None
        if config := entries.get(_TRITON_CONFIG):
            self.consulted.append(config)
            if not _is_file(config):
                raise SetupError(f"{config} is not a readable file; repair or remove it")
            settings = read_triton_settings(config, folder_name(folder))
            note = f"ignored in {_TRITON_CONFIG}: {', '.join(settings.ignored)}" if settings.ignored else None
        elif misnamed := [name for name in entries if name.lower() in (_TRITON_CONFIG, "config.pbtxt.txt")]:
            note = f"{quoted(misnamed[0])} is ignored; rename it to {_TRITON_CONFIG}"
        filename = settings.filename or _MAIN_FILE
        if not settings.names_backend and filename in _OTHER_BACKENDS:
            raise _other_backend(folder, filename)
        # As in Triton, a name with a leading zero is not a version.
        versions = [path for path in self._numbered(folder) if path.name == str(int(path.name))]
        if settings.versions is not None:
            versions = [path for path in versions if int(path.name) in settings.versions]
        for version in versions:
            if path := self._model_file(version, filename):
                return Found(path, int(version.name), settings.table, note)
        for version in () if settings.names_backend else versions:
            for name in sorted(self.entries(version).keys() & _OTHER_BACKENDS.keys()):
                raise _other_backend(version, name)
        listed = "" if settings.versions is None else f" among version_policy's {sorted(settings.versions)}"
        example = f"{max(settings.versions or [1])}/{filename}"
        raise SetupError(
            f"{folder} has no version{listed} that holds {quoted(filename)}; "
            f"put the file in a folder named by a number without leading zeros, as in {quoted(example)}"
        )

    def _model_file(self, folder: Path, relative: str) -> Path | None:
        """The named file in `folder`. A folder of that name holds a model of several files."""
        path: Path | None = folder
        for part in Path(relative).parts:
            path = self._entry(path, part) if path and is_folder(path) else None
        if path and is_folder(path):
            path = self._entry(path, _MAIN_FILE)
        if path and not _is_file(path):
            # A broken symlink. Watch it, because no listing changes when its target appears.
            self.consulted.append(path)
            return None
        return path

    def _entry(self, folder: Path, name: str) -> Path | None:
        """The entry of that name, whatever the letter case of its suffix."""
        entries, wanted = self.entries(folder), Path(name)
        alike = (p for p in entries.values() if p.suffix.lower() == wanted.suffix.lower())
        return entries.get(name) or next((path for path in alike if path.stem == wanted.stem), None)

    def _onnx_files(self, folder: Path) -> list[Path]:
        paths = self.entries(folder).values()
        return [path for path in paths if path.suffix.lower() == ".onnx" and not is_folder(path)]

    def _subfolders(self, folder: Path) -> list[Path]:
        return [path for path in self.entries(folder).values() if is_folder(path)]

    def _places(self, folder: Path) -> list[Path]:
        """Where a Hugging Face folder keeps its ONNX files."""
        return [folder, *(path for path in self._subfolders(folder) if path.name == "onnx")]

    def _candidates(self, folder: Path) -> list[Path]:
        return [path for place in self._places(folder) for path in self._onnx_files(place)]

    def _main_files(self, folder: Path) -> list[Path]:
        return [path for place in self._places(folder) if (path := self._model_file(place, _MAIN_FILE))]

    def _numbered(self, folder: Path) -> list[Path]:
        """The subfolders named by a number, highest first."""
        numbered = [path for path in self._subfolders(folder) if re.fullmatch("[0-9]+", path.name)]
        return sorted(numbered, key=lambda path: int(path.name), reverse=True)

    def _has_versions(self, folder: Path) -> bool:
        """Whether a numbered subfolder holds a model file, for any of Triton's backends."""
        return any(
            self._onnx_files(version) or self.entries(version).keys() & {_MAIN_FILE, *_OTHER_BACKENDS}
            for version in self._numbered(folder)
        )

    def _may_be_model(self, path: Path) -> bool:
        if not is_folder(path) or _TRITON_CONFIG in self.entries(path):
            return True
        return self._has_versions(path) or bool(self._candidates(path))


def _other_backend(folder: Path, filename: str) -> SetupError:
    return SetupError(
        f"{folder}: {filename} is for the backend {quoted(_OTHER_BACKENDS[filename])}, "
        'and only "onnxruntime" is served; export the model to ONNX'
    )
