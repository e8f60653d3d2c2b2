"""The exact arithmetic by which a model's makers size an image. An `images` table can only approximate it.

A shift of one pixel can change a classifier's top class, so each rule rounds as its makers' code does.
"""

from dataclasses import dataclass

from inferlane_schemas.wire.images import Box

# Width and height.
Size = tuple[int, int]
# Left, top, right and bottom, which need not lie between pixels.
Area = tuple[float, float, float, float]


@dataclass(frozen=True)
class ResizeThenCrop:
    """The image is resized, and the tensor is cut from its middle."""

    # One number is the length of the shorter edge, and the image keeps its proportions.
    resized: int | Size
    crop: Size
    # torchvision rounds half an odd margin to the even number, and transformers rounds it down.
    half_to_even: bool = False

    def area(self, box: Box) -> Area:
        """The part of `box` that the crop shows."""
        if isinstance(self.resized, int):
            shorter = min(box.width, box.height)
            width, height = self.resized * box.width // shorter, self.resized * box.height // shorter
        else:
            width, height = self.resized
        left, right = self._span(box.x, box.width, width, self.crop[0])
        top, bottom = self._span(box.y, box.height, height, self.crop[1])
        return left, top, right, bottom

    def _span(self, start: int, length: int, resized: int, kept: int) -> tuple[float, float]:
        margin = round((resized - kept) / 2) if self.half_to_even else (resized - kept) // 2
        return start + margin * length / resized, start + (margin + kept) * length / resized

    def __str__(self) -> str:
        if isinstance(self.resized, int):
            first = f"resize the shorter edge to {self.resized}"
        else:
            first = f"stretch to {self.resized[0]}x{self.resized[1]}"
        return f"{first}, crop the middle {self.crop[0]}x{self.crop[1]}"


@dataclass(frozen=True)
class ByEdges:
    """The image keeps its proportions, and is as large as both limits allow. DETR uses this."""

    shorter: int
    longer: int
    # Both edges are then rounded down to a multiple of this.
    step: int = 1

    def size(self, box: Box) -> Size:
        short, long = sorted((box.width, box.height))
        exact = self.longer * short / long if long / short * self.shorter > self.longer else self.shorter
        if round(exact) != short:
            short, long = round(exact), int(exact * long / short)
        short, long = (max(self.step, edge - edge % self.step) for edge in (short, long))
        return (short, long) if box.width < box.height else (long, short)

    def __str__(self) -> str:
        return f"resize the shorter edge to {self.shorter}, the longer to at most {self.longer}"


@dataclass(frozen=True)
class ThinBars:
    """A letterbox whose bars are cut to under one stride. Ultralytics uses this for free axes."""

    full: Size
    stride: int

    def picture(self, box: Box) -> Size:
        """The size of the image between the bars."""
        scale = min(self.full[0] / box.width, self.full[1] / box.height)
        return max(1, round(box.width * scale)), max(1, round(box.height * scale))

    def size(self, box: Box) -> Size:
        width, height = self.picture(box)
        return width + (self.full[0] - width) % self.stride, height + (self.full[1] - height) % self.stride

    def __str__(self) -> str:
        return f"letterbox within {self.full[0]}x{self.full[1]}, to a multiple of {self.stride}"


Rule = ResizeThenCrop | ByEdges | ThinBars
