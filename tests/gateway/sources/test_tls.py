"""Cameras over TLS, whose certificates must be verified for every part of the video."""

from urllib.parse import quote

import pytest

from inferlane.files._containers import opened_url, packets_of
from tests.support.cameras import PASSWORD, HttpCamera, rtsp_camera, write_video
from tests.support.service import until
from tests.support.sinks import certificate, free_port

pytestmark = pytest.mark.external
ESCAPED = quote(PASSWORD, safe="")


@pytest.fixture
def trusted(tmp_path, monkeypatch):
    files = certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
    monkeypatch.setenv("no_proxy", "*")
    return files


@pytest.fixture
def camera(trusted, tmp_path):
    with HttpCamera(trusted) as camera:
        camera.files["/clip.ts"] = write_video(tmp_path / "clip.ts").read_bytes()
        yield camera


def packets_in(camera, *segments, end="#EXT-X-ENDLIST\n"):
    entries = "".join(f"#EXTINF:0.5,\n{segment}\n" for segment in segments)
    camera.files["/list.m3u8"] = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{entries}{end}".encode()
    with opened_url(camera.url("/list.m3u8", ESCAPED)) as container:
        return len(list(packets_of(container)))


def test_videos_and_playlists_play_from_a_trusted_server(camera):
    for path in "/live", "/clip.ts":
        with opened_url(camera.url(path, ESCAPED)) as container:
            assert next(container.decode(video=0)).width == 64
    clip = camera.files["/clip.ts"]
    camera.files["/thrice.ts"] = 3 * clip
    assert packets_in(camera, "clip.ts", f"#EXT-X-BYTERANGE:{len(clip)}@{len(clip)}\nthrice.ts") == 20


@pytest.mark.parametrize("good_ones", [0, 8])
def test_a_segment_from_an_untrusted_server_is_refused(camera, tmp_path, good_ones):
    (other := tmp_path / "other").mkdir()
    with HttpCamera(certificate(other)) as stranger:
        stranger.files = camera.files
        with pytest.raises(ValueError, match="certificate is not trusted") as refusal:
            packets_in(camera, *["clip.ts"] * good_ones, stranger.url("/clip.ts", ESCAPED))
        assert "s3cret" not in str(refusal.value)
        with pytest.raises(ValueError, match="certificate is trusted"):
            packets_in(stranger, "clip.ts")


def test_a_playlist_over_https_leads_to_neither_http_nor_a_file(camera, tmp_path):
    with HttpCamera() as plain:
        plain.files = camera.files
        for segment in plain.url("/clip.ts", ESCAPED), f"file://{tmp_path}/clip.ts":
            with pytest.raises(ValueError, match="not at an https URL"):
                packets_in(camera, segment)


def test_rtsps_verifies_the_certificate_and_its_name(trusted, tmp_path, monkeypatch):
    port = free_port()
    tls = f"rtspEncryption: optional\nrtspsAddress: 127.0.0.1:{port}\n"
    tls += f"rtspServerCert: {trusted[0]}\nrtspServerKey: {trusted[1]}\n"

    def outcome(host):
        try:
            with opened_url(f"rtsps://me:word@{host}:{port}/main") as container:
                return f"width {next(container.decode(video=0)).width}"
        except ValueError as error:
            return str(error)

    with rtsp_camera(tmp_path, free_port(), write_video(tmp_path / "clip.mp4", 40), "word", tls):
        until(lambda: outcome("127.0.0.1") == "width 64")
        assert "names the URL's host" in outcome("localhost")
        monkeypatch.delenv("SSL_CERT_FILE")
        assert "certificate is trusted" in outcome("127.0.0.1")
