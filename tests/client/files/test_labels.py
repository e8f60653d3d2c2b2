import pytest

from inferlane.files import read_labels

PETS = {0: "cat", 1: "dog", 2: "red fox"}


@pytest.fixture
def read(tmp_path):
    def read(name, text, classes=None):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_labels(tmp_path / name, classes)

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.names", "cat\rdog\rred fox\r"),
        ("a.txt", "# Classes\n\n2 red fox\n0 cat\n1 dog\n"),
        ("a.txt", "0. cat\n1. dog\n2. red fox\n"),
        ("a.txt", "dog,1\ncat,0\nred fox,2\n"),
        ("a.txt", "id\tname\n0\tcat\n1\tdog\n2\tred fox\n"),
        ("a.txt", "{0: 'cat',\n 1: 'dog',\n 2: 'red fox'}"),
        ("a.txt", '["cat",\n"dog",\n"red fox"]'),
        ("a.csv", "id,name\n0,cat\n1,dog\n2,red fox\n"),
        ("a.CSV", '\ufeffsep=;\r\nOur pets;\r\n;\r\n"Class ID";NAME\r\n2;red fox\r\n;\r\n0;cat\r\n1;dog\r\n'),
        ("a.csv", "Nummer;Tier\n0;cat\n1;dog\n2;red fox\n"),
        ("a.csv", "0, cat\n1, dog\n2, red fox\n"),
        ("a.csv", "dog,1\ncat,0\nred fox,2\n"),
        ("a.csv", ",0\n0,cat\n1,dog\n2,red fox\n"),
        ("a.csv", "label\ncat\ndog\nred fox\n"),
        ("a.csv", "cat\ndog\nred fox\n"),
        ("a.csv", "cat,dog,red fox\n"),
        ("a.csv", "index,mid,display_name\n0,/m/01,cat\n1,/m/02,dog\n2,/t/d3,red fox\n"),
        ("a.csv", "LabelName,DisplayName\n/m/01,cat\n/m/02,dog\n/m/03,red fox\n"),
        ("a.csv", "/m/01,cat\n/m/02,dog\n/m/03,red fox\n"),
        ("a.csv", "name,r,g,b\ncat,64,128,64\ndog,192,0,128\nred fox,0,128,192\n"),
        ("a.csv", "tag_id,name,count\n9999,cat,70\n4705,dog,5\n212,red fox,1\n"),
        ("a.tsv", "name\tindex\nred fox\t2.0\ncat\t0.0\ndog\t1.0\n"),
        ("a.json", '["cat", "dog", "red fox"]'),
        ("a.json", '{"2": "red fox", "0": "cat", "1": "dog"}'),
        ("a.json", '{"dog": 1, "cat": 0, "red fox": 2}'),
        ("a.json", '{"0": ["n02121620", "cat"], "1": ["n02084071", "dog"], "2": ["n02119022", "red fox"]}'),
        ("a.json", '{"num_classes": 3, "label_names": ["cat", "dog", "red fox"]}'),
        ("a.json", '{"model_type": "vit", "label2id": {"cat": 0, "dog": 1, "red fox": 2}}'),
        (
            "a.json",
            '{"images": [], "categories": [{"supercategory": "wild", "id": 2, "name": "red fox"},'
            '{"supercategory": "pet", "id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]}',
        ),
    ],
)
def test_every_form_gives_the_same_names(read, name, text):
    assert read(name, text, classes=3) == PETS


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("a.txt", "\ufefftench,\xa0Tinca tinca \r\ncafé\r\n\r\n", {0: "tench, Tinca tinca", 1: "café"}),
        ("a.txt", "0\n1", {0: "0", 1: "1"}),
        ("a.txt", "0  person\n1: bicycle\n\n12\tstop sign\n", {0: "person", 1: "bicycle", 12: "stop sign"}),
        ("a.txt", "5: bus\n2: car\n", {2: "car", 5: "bus"}),
        ("a.txt", "20 km/h\n30 km/h\n", {0: "20 km/h", 1: "30 km/h"}),
        ("a.txt", "16:9\n4:3\n", {0: "16:9", 1: "4:3"}),
        ("a.txt", "stage 1\nstage 0\n", {0: "stage 1", 1: "stage 0"}),
        ("a.txt", "[PAD]\n<s>\n</s>\n#\n{\n", {0: "[PAD]", 1: "<s>", 2: "</s>", 3: "#", 4: "{"}),
        ("a.csv", 'id,name\n0,"tench, ""Tinca"""\n7,007\n', {0: 'tench, "Tinca"', 7: "007"}),
        ("a.csv", "id;name\n0;tench, Tinca\n1;a, b\n", {0: "tench, Tinca", 1: "a, b"}),
        ("a.csv", "tench, Tinca\ncat\n", {0: "tench, Tinca", 1: "cat"}),
        ("a.csv", "text\nlabel\ntable\n", {0: "text", 1: "label", 2: "table"}),
        ("a.csv", "yes,1\nno,0\n", {0: "no", 1: "yes"}),
        ("a.csv", "no\nyes\n", {0: "no", 1: "yes"}),
        ("a.csv", "id,name\n0,7\n1,9\n", {0: "7", 1: "9"}),
        ("a.csv", "0,cat\n1,\n2,fox\n", {0: "cat", 2: "fox"}),
        ("config.json", '{"id2label": {"1": "dog"}, "label2id": {"LABEL_1": 1}}', {1: "dog"}),
    ],
)
def test_label_files_as_people_have_them(read, name, text, labels):
    assert read(name, text) == labels


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.txt", "cat\n\ndog", "line 2 is empty"),
        ("a.csv", "name\ncat\n\ndog", "line 3 is empty"),
        ("a.txt", "café".encode("latin-1"), "save them as UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "save them as UTF-8"),
        ("a.txt", "\n", "no class"),
        ("a.csv", "id,name\n", "no class"),
        ("a.txt", "Our pets\n0 cat\n1 dog\n", "line 1, 'Our pets', has no number"),
        ("a.txt", "0 cat\n1 dog\n1 fox\n", "class 1 is both 'dog' and 'fox'"),
        ("a.txt", "1 euro\n10 euro\n2 euro\n", "out of order"),
        ("a.csv", "id,name\n0,cat\nl,dog\n2,fox\n", "line 3 has 'l' in place of"),
        ("a.csv", "id,name\n0,tench, Tinca\n1,dog\n", "line 2 has more cells"),
        ("a.csv", "O,cat\n1,dog\n2,fox\n", "line 1 has 'O' in place of"),
        ("a.csv", "id,name\n-1,void\n0,cat\n", "count from 0"),
        (
            "a.csv",
            "id,index,name\n1,0,cat\n2,1,dog\n",
            "columns 1 and 2 could each hold the classes' numbers",
        ),
        ("a.csv", "0,cat,Katze\n1,dog,Hund\n", "columns 2 and 3 could each hold the names"),
        ("a.csv", "cat,120\ndog,30\n", "column 2 may or may not"),
        ("a.json", '["cat", "dog"', "not valid JSON"),
        ("a.json", '{"0": "cat", "0": "dog"}', "both 'cat' and 'dog'"),
        ("a.json", '{"0": 1, "1": 0}', "keys and its values are numbers"),
        ("a.json", '{"model_type": "vit", "hidden_size": 768}', "expected a list of names"),
        ("a.json", '["cat", null]', "one name is None"),
        ("data.yaml", "nc: 1\n", "is YAML"),
        ("a.xlsx", b"PK\3\4\xff", "is a spreadsheet"),
        ("a.txt", "path: ../pets\nnames:\n  0: cat\n  1: dog\n", "is YAML"),
        ("a.txt", "nc: 2\nnames: ['cat', 'dog']\n", "is YAML"),
        ("a.txt", "- cat\n- dog\n", "is YAML"),
        ("a.txt", "item {\n  id: 1\n  name: 'cat'\n}\n", "is protobuf text"),
        ("a.txt", "<labels>\n<label>cat</label>\n</labels>\n", "is XML"),
        ("a.txt", "NAMES = [\n'cat',\n'dog']\n", "source code"),
        ("a.txt", "| id | name |\n| --- | --- |\n| 0 | cat |\n", "is a Markdown table"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(read, name, data, text):
    with pytest.raises(ValueError, match=text):
        read(name, data)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.txt", "background\ncat\ndog\nfox\n", "4 names, but the model has 3 classes; .* 'background'"),
        ("a.csv", "species\ncat\ndog\nfox\n", "4 names, but the model has 3 classes; .* 'species'"),
        ("a.json", '["cat", "dog"]', "2 names, but the model has 3 classes"),
        (
            "a.txt",
            "1 cat\n2 dog\n3 fox\n",
            "class 3, but the model has 3 classes, 0 to 2; number them from 0",
        ),
        ("a.json", '{"0": "cat", "90": "dog"}', "class 90, but the model has 3 classes"),
    ],
)
def test_labels_of_another_model_are_refused_with_both_numbers(read, name, text, reason):
    with pytest.raises(ValueError, match=reason):
        read(name, text, classes=3)


def test_numbered_labels_may_have_gaps(read):
    assert read("a.txt", "1 cat\n5 dog\n", classes=8) == {1: "cat", 5: "dog"}
