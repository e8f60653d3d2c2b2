"""What the path of `--draw` stands for: one picture, a folder of pictures, or a video."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

import av
from PIL import Image, ImageOps

from inferlane import Frame, InferenceError
from inferlane.files._outputs import created, safe
from inferlane_cli.output.detections import Detection
from inferlane_cli.output.drawing.boxes import draw_boxes
from inferlane_cli.output.drawing.pixels import picture_of
from inferlane_cli.output.drawing.video import VIDEO_FORMATS, VideoFile
from inferlane_schemas.errors import SetupError, printable

_PICTURE_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
_QUALITY = 90
# Captions would hide a picture whose longer side has fewer pixels, so it is enlarged by a whole factor.
_LEAST_SIDE = 320


def _with_boxes(
    picture: Image.Image, detections: Sequence[Detection], width: int, height: int
) -> Image.Image:
    """The picture at this size, with black bars if need be. It is scaled first, to keep the text sharp."""
    scale = min(width / picture.width, height / picture.height)
    picture = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    draw_boxes(picture, detections, scale)
    left, top = (width - picture.width) // 2, (height - picture.height) // 2
    return ImageOps.expand(picture, (left, top, width - picture.width - left, height - picture.height - top))


class Canvas:
    """Writes each frame with its boxes. Raises SetupError for a path that it cannot or must not write.

    It draws on a thread of its own. A signal interrupts only the main thread, so no frame is half written.
    """

    def __init__(self, path: str, is_input: Callable[[Path], bool]) -> None:
        self.path, self.count = Path(path), 0
        self._is_input = is_input
        suffix = self.path.suffix.lower()
        self._is_folder = not suffix or path.endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112
        if not path or not (self._is_folder or suffix in _PICTURE_FORMATS or suffix in VIDEO_FORMATS):
            raise SetupError(
                f"--draw cannot write {printable(path) or 'to an empty path'}; name a picture "
                f"({' '.join(_PICTURE_FORMATS)}), a video ({' '.join(VIDEO_FORMATS)}), "
                "or a folder with a final /"
            )
        self._video = VideoFile(self.path) if not self._is_folder and suffix in VIDEO_FORMATS else None
        self._video_size: tuple[int, int] | None = None
        self._refuse_input(self.path)
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[None] | None = None

    @property
    def holds_one(self) -> bool:
        return not self._is_folder and not self._video

    def __enter__(self) -> Self:
        folder = self.path if self._is_folder else self.path.parent
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        return self

    def add(self, frame: Frame, detections: Sequence[Detection], time_s: float, stem: str) -> None:
        """`time_s` is the frame's time in a video, and `stem` its name in a folder."""
        self._wait()
        self._latest = self._thread.submit(self._draw, frame, detections, time_s, stem)

    def __exit__(self, *_: object) -> None:
        closed = self._thread.submit(self._video.close) if self._video else None
        self._thread.shutdown()
        self._wait()
        with self._writing():
            if closed:
                closed.result()

    def _wait(self) -> None:
        with self._writing():
            if self._latest:
                self._latest.result()

    def _draw(self, frame: Frame, detections: Sequence[Detection], time_s: float, stem: str) -> None:
        try:
            picture = picture_of(frame)
        except InferenceError:
            # The worker could not decode it either, and the result's error has said so.
            return
        factor = math.ceil(_LEAST_SIDE / max(picture.size))
        width, height = self._video_size or (picture.width * factor, picture.height * factor)
        picture = _with_boxes(picture, detections, width, height)
        if self._video:
            self._video_size = width, height
            self._video.add(ImageOps.expand(picture, (0, 0, width % 2, height % 2)), time_s)
        else:
            path = self.path / f"{safe(stem)}.jpg" if self._is_folder else self.path
            self._refuse_input(path)
            with created(path) as file:
                picture.save(file, _PICTURE_FORMATS[path.suffix.lower()], quality=_QUALITY, subsampling=0)
        self.count += 1

    def _refuse_input(self, path: Path) -> None:
        if self._is_input(path):
            raise SetupError(f"--draw would replace the input {printable(str(path))}; choose another path")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, av.FFmpegError) as error:
            reason = getattr(error, "strerror", None) or error
            raise SetupError(
                printable(f"cannot write {self.path}: {reason}; choose another --draw")
            ) from None
