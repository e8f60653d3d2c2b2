"""`inferlane send` with each kind of file and each option, to models that return their input."""

import json
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
from onnx import numpy_helper
from PIL import Image

from inferlane.files import read_inputs
from inferlane_cli.commands.send.sending import parse_shape
from tests.support.audio import tone, write_wav
from tests.support.fixtures import PATIENT
from tests.support.graphs import normal, parse
from tests.support.images import distance, noise
from tests.support.models import configure, echo
from tests.support.service import COMMAND, Process, cli, frozen, refusal, serve, until

MODELS = {
    "rows": echo(shape="[N,4]"),
    "free": echo("int16"),
    "sound": echo(),
    "pixels": echo("uint8", "[N,H,W,3]"),
    "sum": parse("(float[N,4] a, float[N,4] b) => (float[N,4] y, float[N,4] z) { y = Add(a, b) z = Neg(a) }"),
}
X = normal(3, 4)
TIED = np.float32([[1, 5, 3, 3], [9, 8, 7, 6]])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serve(configure(tmp_path_factory.mktemp("send"), MODELS, broker=PATIENT)) as service:
        yield service


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def send(service):
    def send(*arguments, status=0):
        """The printed records, by source."""
        done = cli("send", *arguments, "--json", "--connect", service.endpoint)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return {record["meta"]["source"]: record for record in map(json.loads, done.stdout.splitlines())}

    return send


def y(record):
    return np.array(record["outputs"]["y"])


def test_tensor_files_with_bad_ones_among_them(send, tmp_path):
    np.save("a.npy", X)
    np.savez("b.npz", x=X)
    X.tofile("d.bin")
    X[0].tofile("g.RAW")
    (tmp_path / "c.pb").write_bytes(numpy_helper.from_array(X).SerializeToString())
    (tmp_path / "e-short.raw").write_bytes(bytes(15))
    (tmp_path / "f-long.raw").write_bytes(bytes(17))

    records = send("rows", ".", "absent.npy", status=1)

    assert list(records) == [
        "a.npy",
        "b.npz",
        "c.pb",
        "d.bin",
        "e-short.raw",
        "f-long.raw",
        "g.RAW",
        "absent.npy",
    ]
    for name in ("a.npy", "b.npz", "c.pb", "d.bin"):
        assert np.array_equal(y(records[name]), X)
    assert np.array_equal(y(records["g.RAW"]), X[:1])
    for name, size in (("e-short.raw", 15), ("f-long.raw", 17)):
        message = records[name]["error"]["message"]
        assert "expected 16 bytes" in message and f"got {size}" in message
    assert "no such file" in records["absent.npy"]["error"]["message"]


def test_the_library_shapes_raw_files_from_the_status(service):
    X.tofile("x.raw")
    with service.client() as client:
        model = next(model for model in client.status()["models"] if model["name"] == "rows")
        (item,) = read_inputs("x.raw", model["info"]["inputs"])
        assert np.array_equal(client.infer("rows", item.feed)["y"], X)


def test_shape_dtype_and_rows(send):
    values = np.arange(10, dtype="<i2").reshape(5, 2)
    values.tofile("x.bin")

    np.save("doubles.npy", [[1.0, -2.0]])

    assert "give a shape" in send("free", "x.bin", status=1)["x.bin"]["error"]["message"]
    options = ["--shape", "N,2", "--dtype", "int16", "--rows", 2, "--deadline-ms", 60_000]
    records = send("free", "x.bin", "doubles.npy", *options)

    assert y(records.pop("doubles.npy")).tolist() == [[1, -2]]
    assert list(records) == ["x.bin#0", "x.bin#2", "x.bin#4"]
    assert np.array_equal(np.concatenate([y(record) for record in records.values()]), values)


def test_a_model_with_two_inputs(send, tmp_path):
    np.savez("both.npz", a=X, b=X * 2)
    np.save("one.npy", X)
    (tmp_path / "set").mkdir()
    for number, array in enumerate((X, X * 2)):
        (tmp_path / "set" / f"input_{number}.pb").write_bytes(
            numpy_helper.from_array(array).SerializeToString()
        )

    records = send("sum", "both.npz", "one.npy", "set", status=1)

    assert np.array_equal(y(records["both.npz"]), X + X * 2) and np.array_equal(y(records["set"]), X + X * 2)
    assert "takes a, b" in records["one.npy"]["error"]["message"]


def test_photos_as_people_have_them(send, tmp_path):
    rgb, gray = noise(6, 8, 3), noise(6, 8)
    halves = np.uint8([[0] * 8 + [255] * 8] * 8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(halves).save("turned.JPG", exif=exif, quality=100)
    Image.fromarray(np.dstack([rgb, np.uint8([[255] * 4 + [0] * 4] * 6)])).save("alpha.png")
    Image.fromarray(gray).save("grey.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save("deep.png")
    Image.new("CMYK", (8, 6), (0, 255, 255, 0)).save("print.jpeg", quality=100)
    Image.fromarray(rgb).save("café au lait.bmp")
    Image.fromarray(rgb).save("scan.tiff")
    Image.fromarray(rgb).save("web.webp", lossless=True)
    Image.fromarray(noise(64, 64, 3)).save(cut := tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-500])
    (tmp_path / "notes.txt").touch()
    expected = {
        "turned.JPG": np.dstack([np.rot90(halves, -1)] * 3),
        "alpha.png": np.where(np.arange(8)[:, None] < 4, rgb, 255),
        "print.jpeg": np.full((6, 8, 3), (255, 0, 0)),
        **dict.fromkeys(["grey.png", "deep.png"], np.dstack([gray] * 3)),
        **dict.fromkeys(["café au lait.bmp", "scan.tiff", "web.webp"], rgb),
    }

    records = send("pixels", ".", status=1)

    assert records.pop("cut.jpg")["error"]["code"] == "invalid_input"
    assert records.keys() == expected.keys()
    for name, pixels in expected.items():
        assert distance(y(records[name])[0], pixels) <= 2, name


def test_globs_and_numbered_patterns(send, tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("img010.png", "img002.png", "img7.png", "deep/a10.png", "deep/a9.png"):
        Image.new("RGB", (2, 2)).save(name)

    assert list(send("pixels", "img%03d.png", "**/a*.png")) == [
        "img002.png",
        "img010.png",
        "deep/a9.png",
        "deep/a10.png",
    ]


def test_video_files_and_raw_video(send, tmp_path):
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=16, pix_fmt="yuv420p")
        for colour in colours:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), colour, np.uint8))))
        container.mux(stream.encode())
    (tmp_path / "red.yuv").write_bytes(bytes([81] * 8 + [90, 90, 240, 240]) * 2)
    (tmp_path / "red.nv12").write_bytes(bytes([81] * 8 + [90, 240, 90, 240]))
    (tmp_path / "short.yuv").write_bytes(bytes(13))

    files = ["clip.mp4", "short.yuv", "red.yuv", "red.nv12"]
    records = send("pixels", *files, "--size", "4x2", "--output", "out", status=1)

    assert "expected 12 bytes" in records.pop("short.yuv")["error"]["message"]
    assert list(records) == ["clip.mp4#0", "clip.mp4#1", "clip.mp4#2", "red.yuv#0", "red.yuv#1", "red.nv12#0"]
    for record, colour in zip(records.values(), colours + [(255, 0, 0)] * 3, strict=True):
        assert np.abs(y(record) - colour).max() <= 5
    assert [record["meta"].get("pts") for record in records.values()] == [0, 0.1, 0.2, None, None, None]
    first, whole = records["clip.mp4#0"], [0, 0, 32, 16]
    assert first["transforms"] == {"x": [{"source": whole, "target": whole}]}
    assert json.loads((tmp_path / "out/000000-clip.transforms.json").read_text()) == first["transforms"]
    with np.load(*first["files"]) as archive:
        assert list(archive) == ["y"]


def test_pixel_format_matrix_and_range(send, tmp_path):
    (tmp_path / "red.yuv").write_bytes(bytes([54] * 8 + [99, 255, 99, 255]))
    options = ["--size", "4x2", "--pixel-format", "nv12", "--matrix", "bt709", "--range", "full"]

    assert np.abs(y(send("pixels", "red.yuv", *options)["red.yuv#0"]) - (255, 0, 0)).max() <= 2


@pytest.mark.parametrize("format", ["npz", "npy", "raw"])
def test_output_formats_keep_files_of_one_name_apart(send, tmp_path, format):
    (tmp_path / "other").mkdir()
    np.savez("x.npz", a=X, b=X)
    np.savez("other/x.npz", a=-X, b=-X)

    records = send("sum", "x.npz", "other", "--output", "out", "--format", format)

    for seq, (record, a) in enumerate(zip(records.values(), (X, -X), strict=True)):
        stem = f"out/{seq:06d}-x"
        if format == "npz":
            assert record["files"] == [f"{stem}.npz"]
            with np.load(f"{stem}.npz") as archive:
                arrays = [archive["y"], archive["z"]]
        else:
            assert record["files"] == [f"{stem}.y.{format}", f"{stem}.z.{format}"]
            read = np.load if format == "npy" else lambda path: np.fromfile(path, "<f4").reshape(3, 4)
            arrays = list(map(read, record["files"]))
        assert np.array_equal(arrays, [a + a, -a])


@pytest.mark.parametrize("whole", [[], ["--stream", "ranked"]], ids=["in the worker", "in the command"])
def test_top_prints_labels_and_all_ties(service, tmp_path, whole):
    np.save("x.npy", TIED)
    (tmp_path / "labels.txt").write_text("id,name\n0,ant\n1,bee\n2,crème brûlée\n")

    done = cli(
        "send", "rows", "x.npy", "--top", 2, "--labels", "labels.txt", *whole, "--connect", service.endpoint
    )

    assert done.stdout.splitlines() == [
        "x.npy row 0: 1 bee (5)  2 crème brûlée (3)  3 (3)",
        "x.npy row 1: 0 ant (9)  1 bee (8)",
    ]


def test_consume_shows_the_classes_of_a_stream_that_the_worker_ranked(service):
    with Process("consume", "tops", "--top", 2, "--connect", service.endpoint) as consumer:
        consumer.expect("subscribed")
        with service.client() as client, client.stream("rows", "tops", top=3) as stream:
            stream.send(TIED)
        assert consumer.wait() == 0
        assert consumer.log.splitlines()[1:] == [
            "tops 0 row 0: 1 (5)  2 (3)  3 (3)",
            "tops 0 row 1: 0 (9)  1 (8)",
        ]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--labels", "x.npy"], "add --top"),
        (["--top", 1, "--labels", "absent.txt"], "cannot read labels absent.txt"),
        (["--top", 1, "--labels", "x.npy"], "UTF-8"),
        (["--top", 1, "--labels", "five.txt"], "have 5 names, but the model has 4 classes"),
        (["--shape", "1,,3"], "1,3,224,224"),
        (["--size", "1080p"], "1920x1080"),
        (["--output", "x.npy"], "choose another --output"),
    ],
)
def test_a_bad_option_is_one_clear_line(service, tmp_path, options, text):
    np.save("x.npy", X)
    (tmp_path / "five.txt").write_text("background\nash\nbirch\ncedar\npalm\n")

    assert text in refusal("send", "rows", "x.npy", *options, "--connect", service.endpoint)


@pytest.mark.parametrize("command", [["send", "rows", "x.npy", "--json"], ["status"]])
def test_a_full_disk_on_standard_output_is_one_line(service, command):
    np.save("x.npy", X)
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*COMMAND, *command, "--connect", service.endpoint],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )

    assert (done.returncode, done.stderr) == (1, "error: cannot write the output: No space left on device\n")


def test_a_long_job_shows_progress_even_while_it_waits_and_reads_only_a_little_ahead(service, tmp_path):
    normal(2000, 4).tofile("x.raw")
    command = [*COMMAND, "send", "rows", "x.raw", "--rows", "1", "--connect", service.endpoint]
    (pid,), log = service.worker_pids(), tmp_path / "log"
    with (tmp_path / "out").open("w") as out, log.open("w") as errors, frozen(pid):
        process = subprocess.Popen(command, stdout=out, stderr=errors)
        until(lambda: "0 done, 0 failed" in log.read_text(), 15)
        until(lambda: service.metric("inferlane_pending_requests") == 256)

    assert process.wait(60) == 0
    assert len((tmp_path / "out").read_text().splitlines()) == 2000


@pytest.mark.parametrize(
    ("text", "shape"), [("1,x,3", [1, "x", 3]), ("Nx3x8", ["N", 3, 8]), ("[-1, 2]", [-1, 2]), ("7", [7])]
)
def test_a_shape_keeps_every_axis(text, shape):
    assert parse_shape(text) == shape


def test_audio_is_resampled_and_sent_in_timed_chunks(send, tmp_path):
    write_wav(tmp_path / "a.wav", tone(0.25, 48000), 48000, "s16")
    np.save("b.npy", X)

    records = send("sound", "a.wav", "b.npy", "--sample-rate", 16000, "--chunk", 1600, status=1)

    assert "is for audio" in records.pop("b.npy")["error"]["message"]
    assert {source: record["meta"]["pts"] for source, record in records.items()} == {
        "a.wav#0": 0,
        "a.wav#1": 0.1,
        "a.wav#2": 0.2,
    }
    samples = np.hstack([y(record) for record in records.values()])[0]
    assert np.abs(samples[:4000] - tone(0.25))[40:-40].max() < 1e-3 and samples[4000:].tolist() == [0] * 800


@pytest.mark.parametrize("flag", ["--chunk=0", "--chunk=-512", "--sample-rate=0", "--sample-rate=16"])
def test_bad_audio_flags_are_usage_errors(flag):
    done = cli("send", "sound", "a.wav", flag)
    assert done.returncode == 2 and flag.partition("=")[0] in done.stderr


def test_audio_must_fit_the_brokers_own_limit(tmp_path):
    write_wav(tmp_path / "a.wav", tone(17), kind="u8")
    with serve(configure(tmp_path, {"sound": echo()}, broker={**PATIENT, "max_request_mb": 1})) as service:
        command = ["send", "sound", "a.wav", "--connect", service.endpoint]
        assert "holds 16 s at 16000 Hz" in refusal(*command)
        assert "more than the 262144 samples" in refusal(*command, "--chunk", 262145)
