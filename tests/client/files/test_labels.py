import pytest

from inferlane.files import read_labels


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("a.txt", "\ufefftench,\xa0Tinca tinca \r\ncafé\r\n\r\n", {0: "tench, Tinca tinca", 1: "café"}),
        ("a.txt", "0\n1", {0: "0", 1: "1"}),
        ("a.txt", "0  person\n1: bicycle\n\n12\tstop sign\n", {0: "person", 1: "bicycle", 12: "stop sign"}),
        ("a.txt", "20 km/h\n30 km/h\n", {0: "20 km/h", 1: "30 km/h"}),
        ("a.json", '["cat", "dog"]', {0: "cat", 1: "dog"}),
        ("config.json", '{"id2label": {"1": "dog"}}', {1: "dog"}),
    ],
)
def test_label_files_as_people_have_them(tmp_path, name, text, labels):
    (tmp_path / name).write_bytes(text.encode())

    assert read_labels(tmp_path / name) == labels


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.txt", b"cat\n\ndog", "line 2 is empty"),
        ("a.txt", "café".encode("latin-1"), "save them as UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "save them as UTF-8"),
        ("a.txt", b"\n", "no class"),
        ("a.json", b'["cat",]', "not valid JSON"),
        ("a.json", b'{"cat": 0}', "expected a list of names"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, name, data, text):
    (tmp_path / name).write_bytes(data)

    with pytest.raises(ValueError, match=text):
        read_labels(tmp_path / name)
