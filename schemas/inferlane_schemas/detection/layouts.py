"""What the shapes of a detector's tensors say: the size of its image, and how many classes it may have."""

from collections.abc import Iterable, Sequence

# D-FINE's exports scale their boxes by this input.
SIZES_INPUT = "orig_target_sizes"
# For each kind whose raw head scores every class: the columns that are not classes.
_OTHER_COLUMNS = {"yolo-generic": (4, 5), "yolox": (5,), "detr": (1,), "rfdetr": (0,)}
_FINISHED_COLUMNS = 6


def image_size(shape: Sequence[int]) -> tuple[int, int] | None:
    """The width and height of images in NCHW or NHWC, or of one in HWNC or HWCN. None for other shapes."""
    match shape:
        case (_, height, width, 1 | 3) if height > 3 and width > 3:
            return width, height
        case (_, 1 | 3, height, width):
            return width, height
        case (height, width, 1, 1 | 3) | (height, width, 3, 1) | (_, height, width, 1 | 3):
            return width, height
    return None


def fits_classes(kind: str, shapes: Iterable[Sequence[int | str] | None], count: int) -> bool:
    """False if these outputs cannot be those of a detector with so many classes."""
    sizes = {count + other for other in _OTHER_COLUMNS.get(kind, ())}
    if kind == "yolo-generic":
        sizes |= {3 * (count + 5), _FINISHED_COLUMNS}
    return not sizes or any(
        shape is None or any(isinstance(size, str) or size in sizes for size in shape[1:]) for shape in shapes
    )
