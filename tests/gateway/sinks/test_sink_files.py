"""Where sinks note their positions."""

from inferlane_cli.services.sink_files import SinkFiles


def test_each_sink_of_each_configuration_has_a_lasting_file(tmp_path, monkeypatch):
    monkeypatch.delenv("STATE_DIRECTORY")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    pairs = [("a.toml", "x"), ("a.toml", "y"), ("b.toml", "x"), ("a.toml", "x")]
    paths = [SinkFiles(tmp_path / file, lambda: tmp_path).path_for(sink) for file, sink in pairs]
    assert len(set(paths)) == 3 and paths[0] == paths[3]
    assert {path.parent for path in paths} == {tmp_path / "inferlane"}


def test_without_a_lasting_folder_there_is_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "file"))
    files = SinkFiles(tmp_path / "a.toml", lambda: tmp_path / "temporary")
    assert {files.path_for(sink).parent for sink in "xy"} == {tmp_path / "temporary"}
    assert len(caplog.messages) == 1 and "cannot keep their positions" in caplog.text
