"""Checks and saves the models that Frigate uploads. They stay in one folder, and none is ever replaced."""

import asyncio
import re
import tempfile
from pathlib import Path
from typing import Protocol

from inferlane import InferenceError
from inferlane_gateway import log
from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, UNAVAILABLE, quoted

# Each uploaded model gets a worker of its own.
MAX_MODELS = 8
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,127}")


class ModelHost(Protocol):
    """The program that runs the workers. The gateway never loads a model itself."""

    async def load_error(self, path: Path) -> str | None:
        """Why this file does not load, if it does not."""

    def serve_uploads(self) -> None:
        """Start serving what is new in the folder."""


class Uploads:
    """The upload folder. One upload is checked at a time."""

    def __init__(self, folder: Path, max_bytes: int, host: ModelHost) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._host = host
        self._busy_with: str | None = None

    def has(self, name: str) -> bool:
        if not _NAME.fullmatch(name):
            return False
        return name == self._busy_with or (self._folder / f"{name}.onnx").exists()

    async def save(self, name: str, data: memoryview) -> None:
        if not _NAME.fullmatch(name):
            raise InferenceError(INVALID_INPUT, "an uploaded model's name is letters, digits and _.+- only")
        if len(data) > self._max_bytes:
            raise InferenceError(
                TOO_LARGE, f"it has {len(data)} bytes, over {self._max_bytes}; raise frigate_max_upload_mb"
            )
        if self._busy_with:
            raise InferenceError(UNAVAILABLE, "another upload is being checked; restart Frigate after it")
        if len(list(self._folder.glob("*.onnx"))) >= MAX_MODELS:
            raise InferenceError(TOO_LARGE, f"{self._folder} holds {MAX_MODELS} models already; remove some")
        self._busy_with = name
        try:
            # Alone in its folder, a model that names other files for its weights fails the check.
            with tempfile.TemporaryDirectory(prefix=".upload-", dir=self._folder) as scratch:
                path = Path(scratch, f"{name}.onnx")
                await asyncio.to_thread(path.write_bytes, data)
                if fault := await self._host.load_error(path):
                    raise InferenceError(INVALID_INPUT, fault.replace(f"{scratch}/", ""))
                path.rename(self._folder / path.name)
        except OSError as error:
            raise InferenceError(UNAVAILABLE, f"cannot save it: {error.strerror}") from None
        finally:
            self._busy_with = None
        log.info("saved model %s from Frigate in %s", quoted(name), self._folder)
        self._host.serve_uploads()
