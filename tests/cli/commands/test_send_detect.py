"""`send --detect`, `--draw` and `consume --detect`, with a detector that finds white squares."""

import json
import shutil
import signal
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from inferlane import Client, Frame
from tests.support.detectors import ultralytics_detector
from tests.support.fixtures import PATIENT
from tests.support.models import configure
from tests.support.service import COMMAND, Process, cli, output, refusal, serve, until

FOUND = ["boxes", "score", "index", "row"]
SQUARE = [64, 96, 96, 128]
STEPS = """
import numpy as np
from inferlane import Frame

def shrink(frame):
    step = frame.shape[2] // WIDTH
    return {"frame": Frame.rgb(frame[0, ::step, ::step])}

def time_of(score, *, request):
    return {"time": np.array([request.timestamp])}
"""


def unknown_detector():
    model = ultralytics_detector()
    del model.metadata_props[:]
    return model, {"images": {"images": {"resize": "letterbox", "width": 640, "height": 640}}}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detect")
    (folder / "steps.py").write_text(f"WIDTH = {scene().shape[1]}{STEPS}")
    find = {"model": "yolo", "inputs": {"images": "frame"}}
    found = {name: f"find.{name}" for name in FOUND}
    track = {"function": "inferlane.steps:track", "inputs": found, "outputs": ["id"], "state": True}
    clock = {"function": "steps:time_of", "inputs": {"score": "find.score"}, "outputs": ["time"]}
    nodes = {
        "find": find | {"detect": {"min_score": 0.7}},
        "track": track | {"request": True},
        "clock": clock | {"request": True},
    }
    outputs = found | {"id": "track.id", "time": "clock.time"}
    shrink = {"function": "steps:shrink", "inputs": {"frame": "frame"}, "outputs": ["frame"]}
    shrunk = nodes | {"shrink": shrink, "find": nodes["find"] | {"inputs": {"images": "shrink.frame"}}}
    pipelines = {
        "shrunk": {"inputs": ["frame"], "outputs": outputs, "nodes": shrunk},
        "watch": {"inputs": ["frame"], "outputs": outputs, "nodes": nodes},
        "raw": {"inputs": ["frame"], "outputs": {"head": "find.output0"}, "nodes": {"find": find}},
    }
    models = {"yolo": (ultralytics_detector(), {"detect": {"min_score": 0.7}}), "bare": unknown_detector()}
    return configure(folder, models, pipelines=pipelines, broker=PATIENT)


@pytest.fixture(scope="module")
def connect(config):
    with serve(config) as service:
        yield "--connect", service.endpoint


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(scene()).save("a.png")
    Image.new("RGB", (640, 640)).save("empty.png")


def scene():
    pixels = np.zeros((640, 640, 3), np.uint8)
    pixels[96:128, 64:96] = 255
    return pixels


def write_clip(path, times_ms):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"}, width=640, height=640)
        stream.codec_context.time_base = Fraction(1, 1000)
        for time in times_ms:
            frame = av.VideoFrame.from_ndarray(scene(), format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def decoded(path):
    with av.open(path) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def has_box(pixels):
    """Whether the square's left edge has a colour."""
    return np.ptp(np.asarray(pixels)[112, 64].astype(int)) > 60


def records(printed):
    return [json.loads(line) for line in printed.splitlines()]


def test_boxes_are_printed_with_the_names_of_the_model_or_of_a_file(connect):
    printed = output("send", "yolo", "a.png", "empty.png", "--detect", *connect)
    assert printed == "a.png: square 1.00 [64, 96, 96, 128]\nempty.png: no detections\n"

    Path("names.txt").write_text("tile\n")
    flags = "--detect", "--labels", "names.txt", "--json", "--min-score", 0.4, "--output", "out"
    (record,) = records(output("send", "yolo", "a.png", *flags, *connect))
    assert record["detections"][0] == {"index": 0, "label": "tile", "score": 1, "box": SQUARE}
    # The square holds four cells of the next grid, which score a half.
    assert [each["score"] for each in record["detections"]] == [1, 0.5, 0.5, 0.5, 0.5]
    assert record["outputs"] == {} and np.load(record["files"][0])["boxes"][0].tolist() == SQUARE


def test_a_flag_names_the_kind_of_a_model_that_does_not(connect):
    assert "add --kind with one of yolo-generic" in refusal("send", "bare", "a.png", "--detect", *connect)
    printed = output("send", "bare", "a.png", "--detect", "--kind", "yolo-generic", *connect)
    assert printed.startswith("a.png: class 0 ") and "[64, 96, 96, 128]" in printed


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("yolo a.png --detect --top 1", "give only one"),
        ("yolo a.png --draw out.png", "add --detect"),
        ("yolo a.png --min-score 0", "add --detect"),
        ("raw a.png --detect", 'pipeline "raw" has no output boxes, score, index'),
        ("watch a.png --detect --min-score 0.5", "on its model's node"),
        ("yolo a.png empty.png --detect --draw out.png", "give --draw a folder"),
        ("yolo a.png --detect --draw out.gif", "name a picture"),
        ("yolo a.png --detect --draw a.png/out.png", "cannot write"),
        ("yolo a.png --detect --draw new/../a.png", "would replace the input"),
        ("yolo *.png --detect --draw link.png", "would replace the input"),
        ("yolo a.png . --detect --draw .", "would replace the input 000000-a.jpg"),
    ],
)
def test_what_cannot_work_is_refused_and_writes_nothing(connect, arguments, reason):
    Path("link.png").symlink_to("a.png")
    shutil.copy("a.png", "000000-a.jpg")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert reason in refusal("send", *arguments.split(), *connect)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_pipeline_gets_timestamps_and_tracks_each_video_afresh(connect):
    write_clip("clip.mkv", [0, 40, 200])
    flags = "--detect", "--json", "--draw", "out.mp4"
    got = records(output("send", "watch", "clip.mkv", "clip.mkv", *flags, *connect))

    times = [0, 0.04, 0.2, 0.36, 0.4, 0.56]
    assert [record["outputs"] for record in got] == [{"time": [pytest.approx(time)]} for time in times]
    first, second = (got[place]["detections"][0]["id"] for place in (1, 4))
    assert [record["detections"][0]["id"] for record in got] == [None, first, first, None, second, second]
    assert first != second and got[0]["detections"][0]["label"] == "square"
    frames = decoded("out.mp4")
    assert [time for time, _ in frames] == pytest.approx(times)
    assert [has_box(pixels) for _, pixels in frames] == [False, True, True] * 2


def test_standard_input_is_shown_with_ids_and_other_outputs(connect):
    write_clip("clip.mkv", [0, 40])
    with Path("clip.mkv").open() as clip:
        printed = output("send", "watch", "-", "--detect", *connect, stdin=clip)
        assert "would replace" in refusal(
            "send", "watch", "-", "--detect", "--draw", clip.name, *connect, stdin=clip
        )
    assert printed.splitlines()[2:] == [
        "stdin#1: square #1 1.00 [64, 96, 96, 128]",
        "stdin#1: time float64 [1] [0.04]",
    ]


@pytest.mark.parametrize(
    ("flags", "line"),
    [(["--detect"], "0: square 1.00 [64, 96, 96, 128]"), ([], "0: error: .* the result has no boxes")],
    ids=["boxes", "raw"],
)
def test_a_consumer_shows_names(connect, flags, line):
    name = f"door{len(flags)}"
    with Process("consume", name, "--detect", "--from-seq", 0, *connect) as consumer:
        consumer.expect("subscribed")
        output("send", "yolo", "a.png", "--stream", name, *flags, *connect)
        consumer.expect(f"{name} " + line.replace("[", r"\["))
        assert consumer.wait() == 0


def test_one_picture_and_a_folder(connect):
    output("send", "yolo", "a.png", "--detect", "--draw", "one.png", *connect)
    drawn = np.asarray(Image.open("one.png"))
    assert has_box(drawn) and np.array_equal(drawn[128:], scene()[128:])

    Path("other").mkdir()
    shutil.copy("empty.png", "other/a.png")
    shutil.copy("a.png", "%d $x.png")
    Path("bad.png").write_bytes(Path("a.png").read_bytes()[:60])
    np.save("x.npy", np.zeros((1, 3, 64, 64), np.float32))
    inputs = "a.png", "bad.png", "x.npy", "other/a.png", "%d $x.png"
    done = cli("send", "yolo", *inputs, "--detect", "--draw", "out", *connect)

    assert done.returncode == 1 and "cannot decode" in done.stderr and "this is neither" in done.stderr
    assert {path.name: has_box(Image.open(path)) for path in Path("out").iterdir()} == {
        "000000-a.jpg": True,
        "000003-a.jpg": False,
        "000004-%25d%20%24x.jpg": True,
    }


def test_failed_frames_are_written_without_boxes(connect):
    write_clip("clip.mkv", [0, 40])
    done = cli("send", "yolo", "clip.mkv", "--detect", "--deadline-ms", 0, "--draw", "out.mkv", *connect)
    assert done.returncode == 1 and [has_box(pixels) for _, pixels in decoded("out.mkv")] == [False, False]


def test_ctrl_c_leaves_a_video_that_plays(connect):
    arguments = "send", "yolo", "-", "--detect", "--draw", "out.mp4", *connect
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *arguments], **pipes) as send:
        try:
            frame = b"FRAME\n" + scene()[..., 0].tobytes()
            send.stdin.write(b"YUV4MPEG2 W640 H640 F25:1 Cmono\n" + frame * 8)
            send.stdin.flush()
            for _ in range(4):
                assert b"square" in send.stdout.readline()
            send.send_signal(signal.SIGINT)
            until(lambda: send.poll() is not None)
        finally:
            send.kill()
    frames = decoded("out.mp4")
    assert send.returncode == 130 and len(frames) >= 3 and all(has_box(pixels) for _, pixels in frames)


def test_check_says_which_take_the_flag(config):
    lines = output("check", config).splitlines()
    owners = [
        next(title for title in reversed(lines[:place]) if not title.startswith(" ")).split(",")[0]
        for place, line in enumerate(lines)
        if "a yolo-generic detector: `inferlane send --detect`" in line
    ]
    assert owners == ["yolo", "shrunk", "watch"]


@pytest.mark.parametrize("pipeline", ["watch", "shrunk"])
def test_a_track_keeps_its_id_when_the_frames_change_their_size(connect, pipeline):
    small = scene()
    large = small.repeat(3, 0).repeat(3, 1)
    with Client(connect[1]) as client, client.stream(pipeline) as stream:
        for number, pixels in enumerate([small, small, large, large, small]):
            stream.send(Frame.rgb(pixels), timestamp=number / 10)
        stream.end()
        assert [result.outputs["id"].tolist() for result in stream.results(20)] == [[-1], [1], [1], [1], [1]]
