"""Where frames lie in time, and where each video ends, when one stream carries several files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from inferlane import Frame
from inferlane.files import Item

# For pictures and raw video, which have no times. It is FFmpeg's default rate too.
_DEFAULT_PERIOD_S = 1 / 25


def is_video_frame(item: Item) -> bool:
    return isinstance(item.feed, Frame) and item.pts is not None


def _starts_video(item: Item) -> bool:
    return is_video_frame(item) and item.source.endswith("#0")


class Timeline:
    """The first video keeps its own times. Each later file starts one frame after the end of the last."""

    def __init__(self) -> None:
        self._latest_s: float | None = None
        self._period_s = _DEFAULT_PERIOD_S
        self._offset_s = 0.0

    def time_of(self, item: Item) -> float:
        """Call it for each frame, in order. Times always rise."""
        latest = self._latest_s
        if item.pts is None:
            time_s = 0.0 if latest is None else latest + self._period_s
            self._period_s = _DEFAULT_PERIOD_S
        elif latest is None:
            time_s = item.pts
        elif _starts_video(item) or item.pts + self._offset_s <= latest:
            time_s = latest + self._period_s
            self._offset_s = time_s - item.pts
        else:
            time_s = item.pts + self._offset_s
            self._period_s = time_s - latest
        self._latest_s = time_s
        return time_s


def with_video_ends(items: Iterable[Item]) -> Iterator[Item]:
    """Set `end_segment` on a video's last frame if more frames follow, so that no track runs on into them.

    Each video frame is held back until the next item is read, with the errors that come between the two.
    """
    held: list[Item] = []
    for item in items:
        if held and item.error is not None:
            held.append(item)
            continue
        if held and (_starts_video(item) or not is_video_frame(item)):
            held[0] = replace(held[0], end_segment=True)
        yield from held
        held = [item] if is_video_frame(item) else []
        if not held:
            yield item
    yield from held
