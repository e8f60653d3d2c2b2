"""Other builds of onnxruntime, each in a folder of its own.

Every build installs as the package `onnxruntime`, so two in one environment overwrite each other. Kept
apart, each worker process imports the one that its device needs.
"""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from inferlane_schemas.errors import SetupError
from inferlane_worker.devices import builds

FOLDER_VARIABLE = "INFERLANE_RUNTIMES"

# The runtime's folder comes first on the path, so its copies of these would replace the environment's.
_FROM_ENVIRONMENT = ("numpy", "protobuf", "flatbuffers", "packaging")
# Both hold onnxruntime-gpu. With the cuda runtime, TensorRT itself must be on the library path.
_SUBSTITUTES = {"cuda": "tensorrt", "tensorrt": "cuda"}


def folder(kind: str) -> Path:
    base = os.environ.get(FOLDER_VARIABLE) or Path(sys.prefix, "share", "inferlane", "runtimes")
    return Path(base).expanduser().absolute() / f"{kind}-{sys.implementation.cache_tag}"


def installed(kind: str) -> Path | None:
    target = folder(kind)
    return target if (target / "onnxruntime").is_dir() else None


def serving(kind: str) -> Path | None:
    """The folder that a device of this kind imports onnxruntime from, if one is installed."""
    return installed(kind) or installed(_SUBSTITUTES.get(kind, kind))


def install(kind: str, *requirements: str) -> Path:
    """Install or replace a runtime, and return its folder. The default requirements are the pinned ones."""
    builds.check_kind(kind)
    requirements = requirements or builds.plan(kind).requirements
    target = folder(kind)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # A failed or interrupted download leaves the runtime that was there before.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".installing-") as scratch:
            staged = Path(scratch, "new")
            done = subprocess.run([*_installer(), "--target", str(staged), *requirements], check=False)
            if done.returncode or not (staged / "onnxruntime").is_dir():
                raise SetupError(
                    f"installing {' '.join(requirements)} gave no onnxruntime package; see the installer's "
                    "output above, and check that each package can be downloaded here, for this Python "
                    "version and platform"
                )
            _remove_duplicates(staged)
            if target.exists():
                target.rename(Path(scratch, "old"))
            staged.rename(target)
    except OSError as error:
        raise SetupError(
            f"cannot install into {target}: {error.strerror}; set {FOLDER_VARIABLE} to a folder you can write"
        ) from None
    return target


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-warn-conflicts"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    raise SetupError(f"this environment has no pip; add it with `{sys.executable} -m ensurepip`")


def _remove_duplicates(staged: Path) -> None:
    for name in _FROM_ENVIRONMENT:
        for distribution in importlib.metadata.distributions(name=name, path=[str(staged)]):
            for top in {file.parts[0] for file in distribution.files or ()} - {".."}:
                shutil.rmtree(staged / top, ignore_errors=True)
