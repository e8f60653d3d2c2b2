import subprocess

import numpy as np
import pytest

from inferlane import Frame
from inferlane_schemas.errors import InferenceError
from tests.support.images import distance, prepared

pytestmark = pytest.mark.external

WIDTH, HEIGHT, STRIDE, STORED_ROWS = 1920, 1080, 2048, 1088
CORNERS = np.indices((2, 2, 2)).reshape(3, 8).T


def ffmpeg(data, source, target, scale):
    command = f"ffmpeg -v error -f rawvideo -pix_fmt {source} -s {WIDTH}x{HEIGHT} -i pipe:0"
    command += f" -vf scale={scale}:flags=accurate_rnd+full_chroma_int -f rawvideo -pix_fmt {target} pipe:1"
    done = subprocess.run(command.split(), input=data.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout, np.uint8)


def padded(plane, columns, rows):
    return np.pad(
        plane, ((0, rows - len(plane)), (0, columns - plane.shape[1])), constant_values=200
    ).tobytes()


@pytest.mark.parametrize("range", ["limited", "full"])
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
@pytest.mark.parametrize(("format", "pix_fmt"), [("nv12", "nv12"), ("i420", "yuv420p")])
def test_colour_bars_are_within_two_levels_of_ffmpeg(format, pix_fmt, matrix, range):
    bars = np.array([CORNERS * 255, CORNERS * 151 + 40], np.uint8).repeat(540, 0).repeat(240, 1)
    yuv = ffmpeg(bars, "rgb24", pix_fmt, f"out_color_matrix={matrix}:out_range={range}")
    expected = ffmpeg(yuv, pix_fmt, "rgb24", f"in_color_matrix={matrix}:in_range={range}").reshape(bars.shape)
    luma, chroma = np.split(yuv, [WIDTH * HEIGHT])
    planes = 1 if format == "nv12" else 2
    buffer = padded(luma.reshape(HEIGHT, WIDTH), STRIDE, STORED_ROWS) + b"".join(
        padded(plane, STRIDE // planes, STORED_ROWS // 2) for plane in chroma.reshape(planes, HEIGHT // 2, -1)
    )
    options = {"stride": STRIDE, "padded_height": STORED_ROWS, "matrix": matrix, "range": range}

    frame = Frame.from_buffer(buffer, format, WIDTH, HEIGHT, **options)

    inside = np.ix_(abs(np.arange(HEIGHT) % 540 - 270) < 260, abs(np.arange(WIDTH) % 240 - 120) < 110)
    assert distance(prepared(frame)[0][inside], expected[inside]) <= 2
    assert (
        distance(prepared(frame, ("N", 224, 224, 3))[0, 56::112, 14::28], expected[270::540, 120::240]) <= 2
    )
    with pytest.raises(InferenceError, match="needs"):
        Frame.from_buffer(buffer[: WIDTH * HEIGHT * 3 // 2], format, WIDTH, HEIGHT, **options)
