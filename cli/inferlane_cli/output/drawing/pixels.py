"""A frame in any format as an RGB picture, in the coordinates that its boxes have."""

import cv2
import numpy as np
from PIL import Image

from inferlane_schemas.arrays.frame import Frame, parts
from inferlane_schemas.arrays.image_decoding import Photo
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.images import SUBSAMPLED, ImageSpec

# The shares of red and blue in luma, from the ITU's recommendations of these numbers.
_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
# The level of black, and the gains of luma and chroma.
_RANGES = {"limited": (16, 255 / 219, 255 / 224), "full": (0, 1.0, 1.0)}


def picture_of(frame: Frame) -> Image.Image:
    """Raises InferenceError for an encoded image that is damaged."""
    first, *chroma = frame.to_planes()
    if frame.format == "encoded":
        pixels = Photo(first.tobytes()).pixels()
    elif frame.format in SUBSAMPLED:
        pixels = _from_yuv(first[0], np.dstack([plane[0] for plane in chroma]), parts(frame)[0].spec)
    else:
        pixels = first[0, ..., ::-1] if frame.format == "bgr" else first[0]
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def _from_yuv(luma: Array, chroma: Array, spec: ImageSpec) -> Array:
    (red, blue), (black, gain, chroma_gain) = _WEIGHTS[spec.matrix], _RANGES[spec.range]
    from_v, from_u = 2 * (1 - red) * chroma_gain, 2 * (1 - blue) * chroma_gain
    green = 1 - red - blue
    matrix = np.array(
        [[gain, 0, from_v], [gain, -from_u * blue / green, -from_v * red / green], [gain, from_u, 0]]
    )
    height, width, _ = luma.shape
    yuv = np.dstack([luma, cv2.resize(chroma, None, fx=2, fy=2)[:height, :width]])
    return cv2.transform(yuv, np.column_stack([matrix, -matrix @ (black, 128, 128)]))
