import av
import numpy as np
import pytest
from PIL import Image

from inferlane.files import read_inputs
from tests.support.images import distance, noise, prepared, saved

COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]


def write_video(path, codec, pix_fmt, colorspace):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, width=50, height=34, pix_fmt=pix_fmt)
        stream.codec_context.colorspace = {"itu709": 1, "itu601": 5}[colorspace]
        for colour in COLOURS:
            frame = av.VideoFrame.from_ndarray(np.full((34, 50, 3), colour, np.uint8), format="rgb24")
            container.mux(stream.encode(frame.reformat(format=pix_fmt, dst_colorspace=colorspace)))
        container.mux(stream.encode())


def test_a_folder_of_photos_as_people_have_them(tmp_path):
    formats = {"Café au lait.JPG": "JPEG", "a.bmp": "BMP", "really a png.jpg": "PNG", "s.tif": "TIFF"}
    for name, format in formats.items():
        (tmp_path / name).write_bytes(saved(Image.new("RGB", (6, 4), COLOURS[0]), format))
    (tmp_path / "broken.png").write_text("<html>Not found</html>")

    items = {item.source: item for item in read_inputs([tmp_path])}

    assert "cannot decode" in items.pop(str(tmp_path / "broken.png")).error
    assert set(items) == {str(tmp_path / name) for name in formats}
    for item in items.values():
        assert distance(prepared(item.feed), np.full((1, 4, 6, 3), COLOURS[0])) <= 2


def test_files_that_are_left_out_are_counted(tmp_path, warnings):
    (tmp_path / "deeper").mkdir()
    for name in ("a.HEIC", "b.heic", "notes.md", ".DS_Store"):
        (tmp_path / name).touch()
    others = "3 files with another suffix (.heic, .md)"

    (item,) = read_inputs(tmp_path)
    assert item.error == f"found no tensor, image, video, audio or text files, only {others} and 1 subfolder"

    Image.new("RGB", (2, 2)).save(tmp_path / "c.png")
    assert len(list(read_inputs([tmp_path, tmp_path / "**", tmp_path / "*.png"]))) == 3
    assert warnings == [
        f"{tmp_path}: reading 1 file, and leaving out {others} and 1 subfolder",
        f"{tmp_path / '**'}: reading 1 file, and leaving out {others}",
    ]


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png"])
def test_pages_that_are_left_out_are_counted(tmp_path, warnings, suffix):
    first, *rest = (Image.new("RGB", (6, 4), colour) for colour in COLOURS)
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=rest, lossless=True)

    (item,) = read_inputs(path)

    assert distance(prepared(item.feed), np.full((1, 4, 6, 3), COLOURS[0])) == 0
    assert warnings == [f"{path}: read the first of 3 pages, and left out 2"]


@pytest.mark.parametrize("format", ["TIFF", "WEBP"])
def test_other_formats_are_turned_upright_once(tmp_path, format):
    pixels, exif = noise(4, 6, 3), Image.Exif()
    exif[0x0112] = 6
    (tmp_path / f"a.{format}").write_bytes(saved(Image.fromarray(pixels), format, exif=exif, lossless=True))

    (item,) = read_inputs([tmp_path])

    np.testing.assert_array_equal(prepared(item.feed)[0], np.rot90(pixels, -1))


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "colorspace", "format"),
    [
        ("a:b.mp4", "libx264", "yuv420p", "itu709", "i420"),
        ("a.mkv", "ffv1", "yuv420p", "itu601", "i420"),
        ("a.avi", "mjpeg", "yuvj420p", "itu601", "i420"),
        ("a.mkv", "ffv1", "yuv444p10le", "itu709", "rgb"),
    ],
)
def test_video_frames_keep_their_colours(tmp_path, name, codec, pix_fmt, colorspace, format):
    write_video(tmp_path / name, codec, pix_fmt, colorspace)

    items = list(read_inputs([tmp_path / name]))

    assert [item.source for item in items] == [f"{tmp_path / name}#{index}" for index in range(3)]
    for item, colour in zip(items, COLOURS, strict=True):
        assert item.feed.format == format
        assert distance(prepared(item.feed), np.full((1, 34, 50, 3), colour)) <= 5


def test_a_phone_video_is_turned_upright(tmp_path):
    pixels = noise(4, 6, 3)
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("png", rate=10, width=6, height=4, pix_fmt="rgb24")
        stream.set_display_rotation(-90)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")) + stream.encode())

    (item,) = read_inputs([tmp_path])

    np.testing.assert_array_equal(prepared(item.feed)[0], np.rot90(pixels, -1))


@pytest.mark.parametrize("data", [b"", b"not a video" * 9])
def test_a_file_that_is_no_video_is_reported(tmp_path, data):
    (tmp_path / "a.mp4").write_bytes(data)

    (item,) = read_inputs([tmp_path])

    assert "video" in item.error


@pytest.mark.parametrize(("pixel_format", "chroma"), [(None, [90] * 6 + [240] * 6), ("nv12", [90, 240] * 6)])
def test_raw_video_is_cut_into_frames(tmp_path, pixel_format, chroma):
    (tmp_path / "red.yuv").write_bytes(bytes([81] * 15 + chroma) * 2)

    frames = [item.feed for item in read_inputs([tmp_path], size=(5, 3), pixel_format=pixel_format)]

    assert distance(prepared(frames), np.full((2, 3, 5, 3), (255, 0, 0))) <= 1
    assert "width and height" in next(read_inputs([tmp_path])).error
    assert "expected 24 bytes, or a multiple" in next(read_inputs([tmp_path], size=(4, 4))).error
