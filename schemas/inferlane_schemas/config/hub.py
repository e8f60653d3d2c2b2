"""Fetches a model that is named as `hf://OWNER/NAME` into huggingface_hub's cache."""

import os
import re
from functools import cache
from pathlib import Path

from inferlane_schemas.errors import SetupError, printable
from inferlane_schemas.extras import extra

SCHEME = "hf://"
# `Path` has made the two slashes one.
_ADDRESS = re.compile(
    r"hf:/([\w.-]+/([\w.-]+))(?:@([\w.-]+))?(?:/((?:[\w-][\w.-]*/)*[\w.-]+\.onnx))?", re.ASCII
)
_MAIN_FILES = ("model.onnx", "onnx/model.onnx")
_SIDE_FILES = ("*config*.json", "tokenizer.json", "modules.json")


def is_on_hub(path: Path) -> bool:
    return path.parts[:1] == ("hf:",)


@cache
def fetch(path: Path) -> tuple[str, Path]:
    """The repository's name and its ONNX file. A process asks once, so that its reloads keep one revision."""
    shown = printable(path.as_posix().replace("hf:/", SCHEME, 1))
    if not (address := _ADDRESS.fullmatch(path.as_posix())):
        raise SetupError(
            f"{shown}: write hf://OWNER/NAME, and after that @REVISION or /FILE.onnx if you need them"
        )
    repository, name, revision, file = address.groups()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with extra("text", shown):
        from huggingface_hub import snapshot_download
    files = (file,) if file else _MAIN_FILES
    # Large weights lie beside the graph, as model.onnx_data or model.onnx.data.
    patterns = [*_SIDE_FILES, *(each + suffix for each in files for suffix in ("", "?data*"))]
    try:
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:
        reason = printable(" ".join(str(error).split())[:400])
        raise SetupError(f"cannot fetch {shown}: {reason}") from None
    for each in files:
        if (folder / each).is_file():
            return name, folder / each
    advice = "check that name" if file else "add its ONNX file's path to the address, or export it to ONNX"
    raise SetupError(f"{shown} has no {' or '.join(files)}; {advice}")
