"""Opens a file, a URL, a device or standard input with FFmpeg. This module needs the vision extra."""

import errno
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Stream

from inferlane.files._urls import options_for
from inferlane_schemas.config.urls import scheme_of

# A server that sends nothing for this long is given up, even if its connection stays open.
SILENT_S = 5.0
# The formats whose readers fetch further URLs.
_PLAYLISTS = {"hls", "dash"}


class _Unsupported(ValueError):
    """FFmpeg refused to go on, as it does for a format that is not on its list."""


@contextmanager
def opened(path: Path, kind: str) -> Iterator[InputContainer]:
    """FFmpeg's errors, also those in the body, become a `ValueError` that names the `kind` of file."""
    if not path.stat().st_size:
        raise ValueError(f"the {kind} file is empty")
    with path.open("rb") as file, _opened_file(file, kind) as container:
        yield container


@contextmanager
def opened_stdin() -> Iterator[InputContainer]:
    # Without a buffer, a frame is read as soon as it has come.
    with open(0, "rb", buffering=0, closefd=False) as file, _opened_file(file, "video") as container:
        yield container


@contextmanager
def opened_url(url: str) -> Iterator[InputContainer]:
    options, failure = options_for(url), "cannot read the video"
    # FFmpeg knows schemes in lower case only.
    url = f"{scheme_of(url)}://{url.partition('://')[2]}"
    is_https = scheme_of(url) == "https"
    formats = {"format_whitelist": ",".join(av.formats_available - _PLAYLISTS)} if is_https else {}
    with ExitStack() as stack:
        try:
            container = stack.enter_context(_opened(url, failure, options | formats, timeout=SILENT_S))
        except _Unsupported:
            if not is_https:
                raise
            from inferlane.files._playlists import PlaylistFetcher

            fetcher = PlaylistFetcher(SILENT_S)
            # Only FFmpeg's own connections can be used again, or be opened ahead.
            options |= {"http_persistent": "0", "http_multiple": "0"}
            playlist = _opened(fetcher.resolved(url), failure, options, "hls", SILENT_S, fetcher.open)
            container = stack.enter_context(playlist)
        yield container


def opened_device(path: Path) -> AbstractContextManager[InputContainer]:
    return _opened(str(path), "cannot read the device", {}, format="v4l2", timeout=SILENT_S)


def _opened_file(file: BinaryIO, kind: str) -> AbstractContextManager[InputContainer]:
    # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can send it elsewhere.
    return _opened(file, f"cannot decode the {kind}", {"protocol_whitelist": "none"})


@contextmanager
def _opened(
    source: BinaryIO | str,
    failure: str,
    options: dict[str, str],
    format: str | None = None,
    timeout: float | None = None,
    io_open: Callable[..., Any] | None = None,
) -> Iterator[InputContainer]:
    give_up_at = time.monotonic() + (timeout or math.inf)
    try:
        with av.open(
            source, "r", format, options, metadata_errors="replace", timeout=timeout, io_open=io_open
        ) as container:
            give_up_at = math.inf
            yield container
    except av.FFmpegError as error:
        # Opening RTSP reports a timeout as invalid data.
        is_timeout = isinstance(error, av.error.ExitError) or time.monotonic() >= give_up_at
        why = f"nothing came for {SILENT_S:g} s" if is_timeout else error.strerror
        is_tls = isinstance(source, str) and scheme_of(source) in ("https", "rtsps")
        if error.errno == errno.EIO and is_tls and give_up_at < math.inf:
            why = "the TLS connection failed; check that its certificate is trusted and names the URL's host"
        # PyAV's own message has the whole URL, password included.
        raise (_Unsupported if error.errno == errno.EINVAL else ValueError)(f"{failure}: {why}") from None


def packets_of(container: InputContainer, *streams: Stream) -> Iterator["av.Packet[Any]"]:
    """The streams' packets, without the empty ones, which would tell a decoder that the stream has ended."""
    # PyAV can raise this after the last packet, if a new stream appeared in the middle of an MPEG file.
    with suppress(IndexError):
        yield from filter(attrgetter("size"), container.demux(*streams))
