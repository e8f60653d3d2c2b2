"""The pictures and videos of `--draw`, read back with FFmpeg and Pillow."""

import av
import numpy as np
import pytest
from PIL import Image

from inferlane import Frame
from inferlane_cli.output.detections import Detection
from inferlane_cli.output.drawing import fonts
from inferlane_cli.output.drawing.boxes import colour_of, draw_boxes
from inferlane_cli.output.drawing.canvas import Canvas
from inferlane_cli.output.drawing.pixels import picture_of
from inferlane_cli.output.drawing.video import VIDEO_FORMATS

ORANGE = (230, 120, 30)


def plain(width, height):
    return Frame.rgb(np.full((height, width, 3), ORANGE, np.uint8))


def found(box=(40, 60, 120, 100), label="cat", index=0, **fields):
    return Detection(index, label, 0.9, box, **fields)


def drawn(*detections):
    draw_boxes(picture := Image.new("RGB", (320, 180)), detections)
    return np.asarray(picture)


@pytest.mark.parametrize("suffix", VIDEO_FORMATS)
def test_a_video_keeps_its_times_and_colours_through_odd_and_changing_sizes(tmp_path, suffix):
    path, times = tmp_path / f"a:%d{suffix}", [0, 0.1, 0.14, 1.5]
    frames = [plain(321, 181), plain(642, 362), plain(91, 181), plain(321, 181)]
    with Canvas(str(path), lambda _: False) as canvas:
        for frame, time in zip(frames, times, strict=True):
            canvas.add(frame, [found((80, 120, 240, 200))] if frame.width == 642 else [], time, "")

    with av.open(str(path)) as container:
        got = list(container.decode(video=0))
    assert [frame.time - got[0].time for frame in got] == pytest.approx(times)
    first, halved, narrow, _ = (frame.to_ndarray(format="rgb24").astype(int) for frame in got)
    assert first.shape == (182, 322, 3) and list(tmp_path.iterdir()) == [path]
    assert first[90, 160] == pytest.approx(ORANGE, abs=5)
    assert halved[80, 40] == pytest.approx(colour_of(found()), abs=50)
    assert narrow[90, 160] == pytest.approx(ORANGE, abs=8) and narrow[90, 50].max() < 12


def test_a_small_picture_is_enlarged_with_its_boxes(tmp_path):
    with Canvas(str(tmp_path / "a.png"), lambda _: False) as canvas:
        canvas.add(plain(64, 48), [found((10, 20, 30, 40))], 0, "")
    picture = Image.open(tmp_path / "a.png")
    assert picture.size == (320, 240)
    assert [picture.getpixel((x, 150)) for x in (49, 50, 149, 150)] == [
        ORANGE,
        *[colour_of(found())] * 2,
        ORANGE,
    ]


@pytest.mark.parametrize(("matrix", "name"), [("bt601", "ITU601"), ("bt709", "ITU709")])
@pytest.mark.parametrize(("levels", "span"), [("limited", "MPEG"), ("full", "JPEG")])
def test_yuv_gets_the_colour_that_ffmpeg_made_it_from(matrix, name, levels, span):
    source = av.VideoFrame.from_ndarray(np.full((16, 16, 3), ORANGE, np.uint8), format="rgb24")
    yuv = source.reformat(format="yuv420p", dst_colorspace=name, dst_color_range=span)
    y, u, v = (bytes(plane)[0] for plane in yuv.planes)
    luma, chroma = np.full((5, 7), y, np.uint8), np.full((3, 4, 2), (u, v), np.uint8)
    for frame in (
        Frame.nv12(luma, chroma, matrix=matrix, range=levels),
        Frame.i420(luma, chroma[..., 0], chroma[..., 1], matrix=matrix, range=levels),
    ):
        pixels = np.asarray(picture_of(frame)).astype(int)
        assert pixels.shape == (5, 7, 3) and np.abs(pixels - ORANGE).max() <= 2


def test_bgr_and_grey_become_rgb():
    assert picture_of(Frame.bgr(np.uint8([[[1, 2, 3]]]))).getpixel((0, 0)) == (3, 2, 1)
    assert picture_of(Frame.gray(np.uint8([[7]]))).getpixel((0, 0)) == (7, 7, 7)


def test_colours_follow_the_track_or_else_the_class():
    assert colour_of(found(index=1, id=5)) == colour_of(found(index=2, id=5))
    assert len({colour_of(found(id=track)) for track in range(20)}) == 20
    assert len({colour_of(found(index=index)) for index in range(20)}) == 20


@pytest.mark.parametrize("box", [(np.nan, 0, 9, 9), (0, 0, np.inf, 9), (50, 50, 10, 10), (1e30, 0, 2e30, 9)])
def test_a_box_that_is_nowhere_in_the_picture_is_left_out(box):
    assert np.array_equal(drawn(found(box), found()), drawn(found()))


@pytest.mark.parametrize("files", [fonts._FILES, ()], ids=["system fonts", "Pillow's font"])
def test_a_name_that_no_font_has_becomes_its_number(monkeypatch, files):
    monkeypatch.setattr(fonts, "_FILES", files)
    monkeypatch.setattr("inferlane_cli.output.drawing.boxes.font_for", fonts.font_for.__wrapped__)
    # The letter is cuneiform.
    assert np.array_equal(drawn(found(label="\U00012000")), drawn(found(label=None)))
    assert not np.array_equal(drawn(found(label="cat")), drawn(found(label=None)))
