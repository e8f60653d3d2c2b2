import pytest

from inferlane_schemas.config.toml import load_config
from inferlane_schemas.config.urls import expanded, shown
from inferlane_schemas.errors import SetupError


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://camera:554/main", "rtsp://camera:554/main"),
        ("rtsp://me:secret@camera/main", "rtsp://***@camera/main"),
        ("rtsp://me:se@c/r#e?t@camera/main", "rtsp://***@camera/main"),
        ("rtsp://me:secret==@camera/main", "rtsp://***@camera/main"),
        ("http://camera/video?user=me&password=secret", "http://camera/video"),
        ("http://camera/video?user=me@home&password=secret", "http://***"),
        ("http://camera/video?password=se@cret", "http://***"),
        ("rtsp://camera/user=me&password=secret&channel=1", "rtsp://camera/"),
        ("rtsp:/me:secret@camera/main", "***@camera/main"),
        ("me:secret@camera", "***@camera"),
        ("clips/door.mp4", "clips/door.mp4"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, expected):
    assert shown(url) == expected


def test_variables_are_escaped_only_where_they_are_one_field(monkeypatch):
    monkeypatch.setenv("SECRET", "a@b/c&d")
    monkeypatch.setenv("PLACE", "camera:554/main")
    escaped = "a%40b%2Fc%26d"
    assert expanded("rtsp://me:${SECRET}@${PLACE}") == f"rtsp://me:{escaped}@camera:554/main"
    assert expanded("http://${PLACE}?u=a@b&p=${SECRET}") == f"http://camera:554/main?u=a@b&p={escaped}"


@pytest.mark.parametrize(
    ("variable", "why"), [("${NOT_SET}", "NOT_SET}, which is not set"), ("${A-B}", "write")]
)
def test_a_bad_variable_is_refused(variable, why):
    with pytest.raises(SetupError, match=why) as caught:
        expanded(f"rtsp://me:secret@{variable}")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('[sources.door]\nurl = "URL"', r"`model` in \[sources.door\]"),
        ('[sources.door]\nurl = "URL"\nmodel = "m"\nfps = 0', r"fps in \[sources.door\]"),
        ('[sources.door]\nurl = URL\nmodel = "m"', "not valid TOML"),
        ('[sources]\ndoor = "URL"', "Expected `object`"),
        ('[sources.""]\nurl = "URL"\nmodel = "m"', "needs a name"),
        ('[sinks.out]\nurl = "URL"\nstream = ["door"]', r'unknown key "stream" in \[sinks.out\]'),
    ],
)
def test_a_faulty_table_is_named_without_its_url(tmp_path, text, why):
    (file := tmp_path / "a.toml").write_text(text.replace("URL", "rtsp://me:hunter2@camera"))
    with pytest.raises(SetupError, match=why) as caught:
        load_config(file)
    assert "hunter2" not in str(caught.value)
