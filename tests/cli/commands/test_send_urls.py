"""`send` and `read_inputs`, with a URL or standard input."""

import json
import os
from urllib.parse import quote

import pytest

from inferlane.files import read_inputs
from tests.support.cameras import PASSWORD, HttpCamera, measuring, write_video
from tests.support.models import configure
from tests.support.service import cli, output, refusal, serve


@pytest.fixture
def camera(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with HttpCamera() as camera:
        camera.files["/clip.ts"] = write_video(tmp_path / "clip.ts").read_bytes()
        yield camera


def test_send_reads_a_url_and_standard_input_and_hides_the_password(tmp_path, camera):
    with serve(configure(tmp_path, {"m": measuring()})) as service, (tmp_path / "clip.ts").open() as clip:
        send = ("send", "--connect", service.endpoint, "--json", "m")
        env = os.environ | {"CAMERA_PASSWORD": PASSWORD}
        printed = output(*send, camera.url("/clip.ts"), "-", env=env, stdin=clip)
        sources = [json.loads(line)["meta"]["source"] for line in printed.splitlines()]
        names = (camera.url("/clip.ts").replace("me:${CAMERA_PASSWORD}", "***"), "stdin")
        assert sources == [f"{name}#{index}" for name in names for index in range(10)]

        wrong = camera.url(password="hunter2")
        done = cli(*send, wrong, wrong.replace("://", ":/"), wrong.replace("http", "ftp"))
        said = done.stdout + done.stderr + refusal("send", wrong, "m")
        assert done.returncode == 1 and "401" in said and "hunter2" not in said


@pytest.mark.parametrize(("prefix", "frames"), [(None, 10), ("file://", 0), ("crypto+file://", 0)])
def test_a_playlist_reaches_its_server_but_no_local_file(tmp_path, camera, prefix, frames):
    segment = f"{prefix}{tmp_path}/clip.ts" if prefix else "clip.ts"
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:0.5,\n{segment}\n#EXT-X-ENDLIST\n"
    camera.files["/list.m3u8"] = playlist.encode()
    items = list(read_inputs(camera.url("/list.m3u8", quote(PASSWORD, safe=""))))
    assert [bool(item.error) for item in items] == ([False] * frames or [True])
