"""Audio files, and the sound of video files, as requests of mono float32. Needs the vision extra."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from inferlane.files._audio_track import Damage, Track
from inferlane.files._containers import opened
from inferlane.files._item import Item
from inferlane.files._paths import counted, log
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import printable

_SAMPLE_BYTES = 4
# Lossy codecs and resampling overshoot a loud recording, but not to twice the full scale.
_OVERSHOOT = 2.0


def read_audio(path: Path, sample_rate: int | None, chunk: int | None, max_bytes: int) -> Iterator[Item]:
    """An item for each chunk or for the whole file, and one with an error for each damaged stretch."""
    with opened(path, "audio") as container:
        track = Track(container, sample_rate)
        most = max_bytes // _SAMPLE_BYTES
        if chunk is None and track.stated_s * track.rate > most:
            raise _too_long(most, track.rate)
        pieces = _clipped(path, track)
        yield from _whole(path, track, pieces, most) if chunk is None else _chunks(path, track, pieces, chunk)
    if track.cut_short:
        log.warning(
            "%s: the sound ends after %.3f s, which is sooner than its header says; it may be cut short",
            printable(str(path)),
            track.time_s,
        )


def _too_long(most: int, rate: int) -> ValueError:
    return ValueError(
        f"the sound is too long for one request, which holds {most / rate:,.0f} s at {rate} Hz; "
        "give a chunk size"
    )


def _clipped(path: Path, track: Track) -> Iterator[Array | Item]:
    """The track's samples within [-1, 1], and an item in place of each damaged stretch."""
    peak = 0.0
    for piece in track.pieces():
        if isinstance(piece, Damage):
            lost = counted(piece.packets, "packet")
            reason = f"the audio is damaged at {piece.time_s:.3f} s: {lost} could not be decoded"
            yield Item(str(path), error=reason)
            continue
        if not math.isfinite(loudest := float(np.abs(piece).max(initial=0))):
            raise ValueError(f"the audio has a sample that is NaN or infinite, near {track.time_s:.1f} s")
        peak = max(peak, loudest)
        yield piece.clip(-1, 1) if loudest > 1 else piece
    if peak > _OVERSHOOT:
        name = printable(str(path))
        log.warning("%s: samples reach %.6g and are clipped to 1; scale the file down first", name, peak)


def _whole(path: Path, track: Track, pieces: Iterable[Array | Item], most: int) -> Iterator[Item]:
    # A bytearray grows in place, where joining a list of pieces would need twice the memory.
    samples = bytearray()
    for piece in pieces:
        if isinstance(piece, Item):
            yield piece
            continue
        samples += piece.data
        if len(samples) > most * _SAMPLE_BYTES:
            raise _too_long(most, track.rate)
    yield Item(str(path), np.frombuffer(samples, np.float32)[None], pts=track.start_s, end_segment=True)


def _chunks(path: Path, track: Track, pieces: Iterable[Array | Item], size: int) -> Iterator[Item]:
    """A full chunk waits for the next sample, since only that shows that it is not the file's last."""
    samples, filled, number = np.zeros(size, np.float32), 0, 0

    def item(last: bool) -> Item:
        pts = track.start_s + number * size / track.rate
        return Item(f"{path}#{number}", samples[None], pts=pts, end_segment=last)

    try:
        for piece in pieces:
            if isinstance(piece, Item):
                yield piece
                continue
            while len(piece):
                if filled == size:
                    yield item(last=False)
                    samples, filled, number = np.zeros(size, np.float32), 0, number + 1
                taken = min(size - filled, len(piece))
                samples[filled : filled + taken], piece = piece[:taken], piece[taken:]
                filled += taken
    except Exception:
        # A file that fails part of the way must end its segment too, or its state would reach the next file.
        if filled:
            yield item(last=True)
        raise
    yield item(last=True)
