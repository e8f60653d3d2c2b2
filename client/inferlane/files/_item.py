"""What `read_inputs` yields."""

from dataclasses import dataclass

from inferlane_schemas.arrays.frame import Frame
from inferlane_schemas.arrays.tensors import Array

Feed = Array | Frame | dict[str, Array]


@dataclass(frozen=True, eq=False)
class Item:
    """One request's worth of a file, or the reason why there is none.

    Attributes:
        source: The file's path. `#` and a number follow for a video's frame, a chunk of audio, or a split
            tensor's first row. `:` and the line's number follow for a row of a text, CSV or JSON Lines file.
        feed: A bare array or `Frame`, or a dict if the file names its tensors. None after an error.
        error: Why the file or this part of it could not be read, or None.
        pts: The time of a video's frame or of audio's first sample, in seconds from the start of the file.
        end_segment: True for a file's last audio. Pass it to `Stream.send`, so that the next file starts
            with fresh state.
        id: The row's value in `id_column`, as text.
        is_row: True if `feed` is one row of a text, CSV or JSON Lines file.
    """

    source: str
    feed: Feed | None = None
    error: str | None = None
    pts: float | None = None
    end_segment: bool = False
    id: str | None = None
    is_row: bool = False
