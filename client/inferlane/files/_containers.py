"""Opens a video or audio file with FFmpeg. This module needs the vision extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer


@contextmanager
def opened(path: Path, kind: str) -> Iterator[InputContainer]:
    """FFmpeg's errors, also those in the body, become a `ValueError` that names the `kind` of file."""
    if not path.stat().st_size:
        raise ValueError(f"the {kind} file is empty")
    # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can send it elsewhere.
    options = {"protocol_whitelist": "none"}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options=options, metadata_errors="replace") as container,
        ):
            yield container
    except av.FFmpegError as error:
        raise ValueError(f"cannot decode the {kind}: {error.strerror}") from None
