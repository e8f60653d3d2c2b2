"""Sets up `--draw`, and checks that the inputs suit its path."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

from inferlane import Frame
from inferlane.files import Item
from inferlane.files._paths import counted
from inferlane_cli.commands.send.input_files import InputFiles
from inferlane_schemas.errors import SetupError, printable
from inferlane_schemas.extras import vision_extra

if TYPE_CHECKING:
    from inferlane_cli.output.drawing.canvas import Canvas


@contextmanager
def drawing(path: str | None, inputs: InputFiles) -> Iterator["Canvas | None"]:
    """However the block ends, what was drawn is a complete file."""
    if path is None:
        yield None
        return
    with vision_extra("--draw"):
        from inferlane_cli.output.drawing.canvas import Canvas
    with Canvas(path, inputs.holds) as canvas:
        yield canvas
    drawn = counted(canvas.count, "frame") if canvas.count else "nothing"
    print(f"drew {drawn} in {printable(path)}", file=sys.stderr)


def drawable(items: Iterable[Item], canvas: "Canvas") -> Iterable[Item]:
    """The items, with an error in place of each that is not a frame."""
    if canvas.holds_one and len(items := list(islice(items, 2))) > 1:
        raise SetupError(
            f"{printable(str(canvas.path))} is one picture, but there are several inputs or frames; "
            "give --draw a folder, or a video such as boxes.mp4"
        )
    refusal = "--draw needs a picture or a video, and this is neither"
    return (
        item
        if item.feed is None or isinstance(item.feed, Frame)
        else Item(item.source, error=refusal, id=item.id)
        for item in items
    )
