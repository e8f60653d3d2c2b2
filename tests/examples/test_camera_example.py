"""The camera example, which the README shows too."""

import re
import subprocess

import av
import pytest

from tests.support import real_models
from tests.support.cameras import rtsp_camera
from tests.support.paths import ROOT
from tests.support.programs import program
from tests.support.service import output, serve, until
from tests.support.sinks import Mosquitto, free_port

CONFIG = (ROOT / "examples" / "camera" / "service.toml").read_text()
# Six frames that pan over three photos. The README's picture is the last of them, as `--draw` wrote it.
PAN = (
    "[0]scale=-2:400[a];[1]crop=440:400,format=rgb24[b];[2]scale=-2:400,crop=400:400[c];[a][b][c]hstack=3,"
    "loop=5:1,setpts=N/2/TB,crop=1160:400:16*n:0,format=yuv420p"
)


def test_the_readme_shows_the_examples_configuration():
    assert f"```toml\n{CONFIG}```" in (ROOT / "README.md").read_text()


@pytest.mark.external
@pytest.mark.timeout(900)
def test_objects_are_named_and_tracked_both_from_a_file_and_from_the_camera(tmp_path):
    video, drawn, port = tmp_path / "pan.mp4", tmp_path / "tracks.mp4", free_port()
    photos = [real_models.photo(f"{name}.png") for name in ("astronaut", "coffee", "chelsea")]
    encode = [program("ffmpeg"), "-v", "error", *(word for photo in photos for word in ("-i", photo))]
    subprocess.run([*encode, "-filter_complex", PAN, "-r", "2", "-bf", "0", video], check=True)
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache" / "detr").symlink_to(real_models.detr())
    with Mosquitto(tmp_path) as mqtt:
        text = CONFIG.replace("127.0.0.1:8554/door", f"me:secret@127.0.0.1:{port}/main")
        (config := tmp_path / "service.toml").write_text(
            text.replace("mqtt://127.0.0.1/inferlane", mqtt.url())
        )
        with serve(config) as service:
            flags = ["--detect", "--draw", drawn, "--connect", service.endpoint]
            printed = output("send", "watch", video, *flags, timeout=300)
            with rtsp_camera(tmp_path, port, video, "secret"):
                until(lambda: any(not record["error"] for record in mqtt.records("door")), 120)

    second, last = (dict(re.findall(rf"#{frame}: (person|cup|cat) #(\d+)", printed)) for frame in (1, 5))
    assert second == last and len(set(last.values())) == 3
    with av.open(str(drawn)) as container:
        assert sum(1 for _ in container.decode()) == 6
