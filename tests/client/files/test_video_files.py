"""Which stream, which way up, at what time, and what damage costs."""

import re
import struct
import subprocess

import av
import numpy as np
import pytest
from PIL import Image

from inferlane.files import read_inputs
from tests.support.images import distance, prepared, saved
from tests.support.programs import program

CORNERS = np.uint8([[20, 90], [160, 230]])
# a, b, c and d of ISO 14496-12: the point (x, y) is shown at (a x + c y, b x + d y).
MATRICES = {
    (1, 0, 0, 1): [[20, 90], [160, 230]],
    (-1, 0, 0, 1): [[90, 20], [230, 160]],
    (1, 0, 0, -1): [[160, 230], [20, 90]],
    (-1, 0, 0, -1): [[230, 160], [90, 20]],
    (0, 1, -1, 0): [[160, 20], [230, 90]],
    (0, -1, 1, 0): [[90, 230], [20, 160]],
    (0, 1, 1, 0): [[20, 160], [90, 230]],
    (0, -1, -1, 0): [[230, 90], [160, 20]],
}


def write(path, pictures, codec="mpeg4", pix_fmt="yuv420p", **metadata):
    with av.open(str(path), "w") as container:
        container.metadata.update(metadata)
        height, width = pictures[0].shape
        stream = container.add_stream(codec, rate=25, width=width, height=height, pix_fmt=pix_fmt)
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.dstack([picture] * 3), format="rgb24")))
        container.mux(stream.encode())
    return path


def greys(count):
    return [np.full((16, 32), 10 * number, np.uint8) for number in range(count)]


def set_matrix(path, matrix):
    a, b, c, d = (round(value * 65536) for value in matrix)
    at = (data := path.read_bytes()).index(b"tkhd") + 44
    path.write_bytes(data[:at] + struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 1 << 30) + data[at + 36 :])


def erase_packet(path, number):
    with av.open(str(path)) as container:
        at, size = [(packet.pos, packet.size) for packet in container.demux(video=0)][number]
    data = path.read_bytes()
    path.write_bytes(data[:at] + bytes(size) + data[at + size :])


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p"])
@pytest.mark.parametrize("matrix", MATRICES, ids=str)
def test_the_whole_display_matrix_is_applied(tmp_path, matrix, pix_fmt):
    set_matrix(write(tmp_path / "a.mp4", [CORNERS.repeat(16, 0).repeat(32, 1)], "libx264", pix_fmt), matrix)

    (item,) = read_inputs(tmp_path)

    pixels = prepared(item.feed)[0, ..., 0]
    assert pixels.shape == ((32, 64) if matrix[0] else (64, 32))
    assert distance(pixels[4 :: len(pixels) - 8, 4 :: pixels.shape[1] - 8], np.array(MATRICES[matrix])) <= 4


def test_a_rotation_that_comes_only_with_key_frames_holds_for_the_frames_between(tmp_path):
    plain, turned = write(tmp_path / "a.ts", greys(6), "libx264"), tmp_path / "b.ts"
    with av.open(str(plain)) as source, av.open(str(turned), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        inserting = av.BitStreamFilterContext(
            "h264_metadata=display_orientation=insert:rotate=90", source.streams.video[0]
        )
        for packet in (each for read in source.demux() if read.size for each in inserting.filter(read)):
            packet.stream = stream
            target.mux(packet)

    assert [(item.feed.width, item.feed.height) for item in read_inputs(turned)] == [(16, 32)] * 6


def test_a_damaged_packet_is_reported_and_the_frames_after_it_keep_their_times(tmp_path):
    erase_packet(path := write(tmp_path / "a.avi", greys(6), "mjpeg", "yuvj420p"), 3)

    items = list(read_inputs(path))

    gap = items.pop(3)
    assert gap.error == "the video is damaged after frame 2, at 0.080 s: 1 packet could not be decoded"
    assert [item.source for item in items] == [f"{path}#{number}" for number in range(5)]
    assert [item.pts for item in items] == [0, 0.04, 0.08, 0.16, 0.2]
    assert [round(prepared(item.feed).mean(), -1) for item in items] == [0, 10, 20, 40, 50]


def test_frames_that_the_container_loses_without_an_error_are_announced(tmp_path, warnings):
    path = write(tmp_path / "a.mkv", greys(20), "mjpeg", "yuvj420p")
    assert len(list(read_inputs(path))) == 20 and not warnings
    with av.open(str(path)) as container:
        end = [packet.pos for packet in container.demux(video=0)][15]
    path.write_bytes(path.read_bytes()[:end])

    assert len(list(read_inputs(path))) == 15
    assert warnings == [
        f"{path}: no frames for 0.160 s in all, first after 0.560 s; it is damaged, or its frame rate varies"
    ]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.ts", "libx264"), ("a.mpg", "mpeg2video"), ("a.h264", "libx264")]
)
def test_time_starts_at_zero_and_runs_on_through_joined_recordings(tmp_path, warnings, name, codec):
    path = write(tmp_path / name, greys(10), codec)
    path.write_bytes(path.read_bytes() * 2)

    assert [item.pts for item in read_inputs(path)] == pytest.approx(np.arange(20) / 25)
    assert not warnings


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    path = write(tmp_path / "a.avi", greys(3), title="entree")
    path.write_bytes(path.read_bytes().replace(b"entree", "entrée".encode("latin-1")))

    assert [item.error for item in read_inputs(path)] == [None] * 3


def test_a_cameras_exif_in_each_frame_does_no_harm(tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "a camera"
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        packet = av.Packet(saved(Image.new("RGB", (16, 16), "white"), "JPEG", exif=exif))
        packet.stream = container.add_stream("mjpeg", rate=10, width=16, height=16, pix_fmt="yuvj420p")
        packet.pts = packet.dts = 0
        container.mux(packet)

    (item,) = read_inputs(tmp_path)

    assert prepared(item.feed).min() == 255


def ffmpeg(*arguments):
    command = [program("ffmpeg"), "-nostdin", "-y", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True)


def pattern(size="96x64", seconds=1):
    return "-f", "lavfi", "-i", f"testsrc2=s={size}:r=25:d={seconds}"


def shown_by_ffmpeg(path):
    """Each frame's RGB pixels, and its time."""
    options = ["-vf", "showinfo", "-fps_mode", "passthrough", "-pix_fmt", "rgb24", "-f", "rawvideo"]
    done = ffmpeg("-threads", 1, "-i", path, *options, "-")
    frames = re.findall(rb"pts_time:(\S+).*? s:(\d+)x(\d+)", done.stderr)
    pixels = np.frombuffer(done.stdout, np.uint8).reshape(len(frames), int(frames[0][2]), -1, 3)
    return pixels, [float(time) for time, _, _ in frames]


def assert_same_as_ffmpeg(path):
    pixels, times = shown_by_ffmpeg(path)
    items = [item for item in read_inputs(path) if not item.error]
    assert [item.pts for item in items] == pytest.approx(times, abs=1e-3)
    ours = np.concatenate([prepared(item.feed) for item in items])
    assert ours.shape == pixels.shape
    assert np.abs(ours.astype(int) - pixels).mean() < 4


@pytest.mark.external
@pytest.mark.parametrize("matrix", [*MATRICES, (0.866, 0.5, -0.5, 0.866), (2, 0, 0, 2)], ids=str)
def test_orientation_is_ffmpegs(tmp_path, matrix):
    ffmpeg(*pattern("192x128", 0.08), path := tmp_path / "a.mp4")
    set_matrix(path, matrix)

    assert_same_as_ffmpeg(path)


@pytest.mark.external
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mkv", "-disposition:v:0 0 -disposition:v:1 0"),
        ("a.mkv", "-disposition:v:0 default -disposition:v:1 0"),
        ("a.mp4", "-disposition:v:0 0 -disposition:v:1 default"),
        ("a.mp4", "-c:v:1 mjpeg -disposition:v:0 0 -disposition:v:1 attached_pic"),
        ("a.ts", ""),
    ],
)
def test_the_stream_is_the_one_that_ffmpeg_chooses(tmp_path, name, options):
    second = pattern("128x96", 0.04 if "attached_pic" in options else 0.2)
    ffmpeg(*pattern(seconds=0.2), *second, "-map", 0, "-map", 1, *options.split(), path := tmp_path / name)

    assert_same_as_ffmpeg(path)


@pytest.mark.external
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mp4", "libx265"),
        ("a.avi", "libx264"),
        ("a.avi", "mjpeg"),
        ("a.webm", "libvpx-vp9"),
        ("a.ts", "libx264"),
    ],
)
def test_damage_costs_no_more_frames_than_in_ffmpeg_and_is_announced(tmp_path, warnings, name, codec):
    ffmpeg(*pattern(seconds=2), "-c:v", codec, "-g", 12, path := tmp_path / name)
    assert_same_as_ffmpeg(path)
    assert not warnings
    erase_packet(path, 10)

    items = list(read_inputs(path))

    assert 40 < sum(not item.error for item in items) == len(shown_by_ffmpeg(path)[1]) < 50
    assert warnings or any(item.error for item in items)
