"""Opens a video or audio file with FFmpeg. This module needs the vision extra."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream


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


def packets_of(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """The stream's packets, without the empty ones, which would tell a decoder that the stream has ended."""
    # PyAV can raise this after the last packet, if a new stream appeared in the middle of an MPEG file.
    with suppress(IndexError):
        yield from (packet for packet in container.demux(stream) if packet.size)
