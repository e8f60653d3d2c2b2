"""Text, CSV and JSON Lines files, as people save them."""

from pathlib import Path

import numpy as np
import pytest

from inferlane.files import read_inputs
from inferlane.files._lines import MAX_ROW_CHARS


def port(name, dtype, *shape):
    return {"name": name, "dtype": dtype, "shape": ["N", *shape]}


TEXT = [port("text", "string")]
PAIR = [port("x", "float32", 2)]
RERANKER = [port("query", "string"), *TEXT]
UNTYPED = [{"name": "text", "dtype": "any", "shape": None}]
MIXED = [port("age", "int64", 1), port("city", "string", 1), port("fare", "float64")]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content, inputs, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_inputs(name, inputs, **options))


def values(items):
    """Each row's values, or its error."""
    return [
        item.error or [v for array in item.feed.values() for v in array.ravel().tolist()] for item in items
    ]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_each_line_is_a_text(end):
    items = read("a.TXT", end.join(["\ufeff007", "", "  ", 'a, "b\u2028c', "家 🙂"]), TEXT)
    assert values(items) == [["007"], ['a, "b\u2028c'], ["家 🙂"]]
    assert [item.source for item in items] == ["a.TXT:1", "a.TXT:4", "a.TXT:5"]


def test_a_line_that_cannot_be_read_loses_no_other():
    content = b"one\ncaf\xe9\n" + b"x" * (2 * MAX_ROW_CHARS + 5) + b"\nfour\n"
    one, undecoded, long, four = values(read("a.txt", content, TEXT))
    assert (one, four) == (["one"], ["four"]) and "--encoding" in undecoded and "split it" in long


def test_another_encoding_is_read_only_when_named():
    content = "café\nthé\n".encode("utf-16")
    (refusal,) = values(read("a.txt", content, TEXT))
    assert "not utf-8 text" in refusal
    assert values(read("a.txt", content, TEXT, encoding="utf-16")) == [["café"], ["thé"]]
    with pytest.raises(ValueError, match="no encoding is called"):
        read("a.txt", content, TEXT, encoding="hex")


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1.5,2\n-3,1000.25\n",
        "1.5,2\n-3,1000.25",
        "\ufeffa;b\r\n1,5;2\r\n;\r\n\r\n-3;1.000,25\r\n",
        "1,5;2\n-3;1000,25\n",
        "sep=;\na;b\n1,5;2\n\u22123;1\u00a0000,25\n",
        'a,b\n"1,5",2\n-3,"1000,25"\n',
        'a, b\n1.5, 2\n-3, "1,000.25"\n',
        "a\tb\t\n1.5\t2\t\n-3\t1.00025E3\t\n",
        "Sales 2024\n\na|b\n1.5|2\n-3|1000.25\n",
        "Sales,,\n,,\n,a,b\n,1.5,2\n,-3,1000.25\n",
        "Report,2024\n\na,b\n1.5,2\n-3,1000.25\n",
        ",0,1\n0,1.5,2\n1,-3,1000.25\n",
        "x,y\n1.5,2\nx,y\n-3,1000.25\n",
    ],
)
def test_numbers_in_order_however_they_are_saved(content):
    items = read("a.csv", content, PAIR)
    assert values(items) == [[1.5, 2], [-3, 1000.25]]
    assert {(item.feed["x"].dtype.name, item.feed["x"].shape) for item in items} == {("float32", (1, 2))}


@pytest.mark.parametrize(
    "content",
    [
        'id,body\n007,"a, ""b""\nc"\n8,body\n',
        'Body;\r\n\r\n ID ;BODY\r\n007;"a, ""b""\r\nc"\r\n8;body\r\n',
        'Exported,today\nid,body\n007 , "a, ""b""\nc"\n8, body \n',
        'Exported,today\nnote,body,id\n,"a, ""b""\nc",007\nx,body,8\n',
    ],
)
def test_a_text_column_and_its_ids(content):
    items = read("a.csv", content, TEXT, columns="body", id_column="id")
    assert values(items) == [['a, "b"\nc'], ["body"]] and [item.id for item in items] == ["007", "8"]


def test_one_column_of_text_keeps_its_commas():
    assert values(read("a.csv", "Text\na, b\nc, d\ntext, e\n", TEXT)) == [["a, b"], ["c, d"], ["text, e"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "FARE,note,City,age\n0.1,x,007,9007199254740993\n"),
        ("a.csv", "9007199254740993.0,007,0.1\n"),
        ("a.jsonl", '{"fare": 0.1, "note": null, "City": "007", "age": 9007199254740993}\n'),
        ("a.jsonl", '[9007199254740993, "007", 0.1]\n'),
    ],
)
def test_each_input_gets_its_own_dtype_and_shape(name, content):
    (item,) = read(name, content, MIXED)
    got = {name: array.tolist() for name, array in item.feed.items()}
    assert got == {"age": [[9007199254740993]], "city": [["007"]], "fare": [0.1]}


def test_columns_are_sent_in_the_order_given():
    assert values(read("a.csv", "a,b,c\n1,2,3\n", PAIR, columns=["c", "a"])) == [[3, 1]]
    (item,) = read("a.csv", "k,1,2\n", PAIR, id_column="1")
    assert (item.id, values([item])) == ("k", [[1, 2]])


@pytest.mark.parametrize(
    "columns", [["passage"], ["passage", "query"], ["query", "passage"], ["passage", "2"]]
)
@pytest.mark.parametrize("third", ["note", "text"])
def test_a_column_with_an_inputs_name_feeds_it_in_any_order(columns, third):
    (item,) = read("a.csv", f"passage,Query,{third}\np,q,n\n", RERANKER, columns=columns)
    assert {name: array.tolist() for name, array in item.feed.items()} == {"query": ["q"], "text": ["p"]}


def test_the_other_columns_fill_the_other_inputs_in_order():
    content = "fare,town,years,age\n0.5,x,7,8\n"
    assert values(read("a.csv", content, MIXED, columns=["fare", "years", "town"])) == [[7, "x", 0.5]]
    assert values(read("a.csv", content, MIXED, columns="town")) == [[8, "x", 0.5]]
    assert values(read("a.csv", "w,x,y\n1,2,3\n", [*PAIR, port("w", "float32")])) == [[2, 3, 1]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id\ttext\n1\t"Best" ever\n2\t"It was cut\n3\ta "b" c\n', ['"Best" ever', '"It was cut', 'a "b" c']),
        ('text\n"Best" ever\nb\n', ['"Best" ever', "b"]),
        ('id\ttext\n1\t"a\n\tb\n""c"""\n2\td\n', ['a\n\tb\n"c"', "d"]),
        ('id\ttext\tn\n1\t"a\nb"\t5\n', ["a\nb"]),
    ],
)
def test_a_tsv_file_may_quote_its_cells_or_not(content, expected):
    assert values(read("a.tsv", content, TEXT)) == [[text] for text in expected]


def test_quotes_that_would_swallow_rows_are_never_guessed():
    rows = '1\t"It was cut\n2\thello\n3\tscreen is 15"\n4\thello\n'
    (refusal,) = values(read("a.tsv", f"id\ttext\n{rows}", TEXT))
    assert refusal.startswith("line 2: ") and "--quotes or --no-quotes" in refusal
    plain, quoted = (values(read("a.tsv", f"id\ttext\n{rows}", TEXT, quotes=each)) for each in (False, True))
    assert plain == [['"It was cut'], ["hello"], ['screen is 15"'], ["hello"]]
    assert quoted == [["It was cut\n2\thello\n3\tscreen is 15"], ["hello"]]
    *_, late, last = values(read("a.tsv", "id\ttext\n" + "0\ta\n" * 200 + rows, TEXT))
    assert "--no-quotes" in late and last == ["hello"]


def test_an_untyped_input_takes_lines_as_text():
    assert values(read("a.txt", "hello\n007\n", UNTYPED)) == [["hello"], ["007"]]


@pytest.mark.parametrize(
    ("name", "content", "inputs", "options", "advice"),
    [
        ("a.csv", "text\nhello\n", UNTYPED, {}, 'input_types = { text = "string" }'),
        ("a.txt", "hello\n", RERANKER, {}, "--query"),
        ("a.csv", "id,text\n1,a\n", RERANKER, {}, "--query"),
        ("a.csv", "id,body\n1,a\n", RERANKER, {"columns": "body"}, "--query"),
        ("a.tsv", "0\ta\n1\tb\n", TEXT, {"columns": "2", "id_column": "1"}, "give --header or --no-header"),
        ("a.tsv", 'id\ttext\n1\t"a \\"b\\""\n', TEXT, {}, "--no-quotes"),
        ("a.tsv", 'text\n"a\nb"\n', TEXT, {}, "--quotes or --no-quotes"),
        ("a.jsonl", '{"text": null}\n', TEXT, {}, "got null; fill it in"),
    ],
)
def test_an_error_names_what_would_mend_it(name, content, inputs, options, advice):
    (item,) = read(name, content, inputs, **options)
    assert advice in item.error


@pytest.mark.parametrize("source", [".", "*", "%d.txt"])
def test_excluded_files_are_not_listed(source):
    for name in ("1.txt", "2.txt"):
        Path(name).write_text("ant\n")
    assert [item.source for item in read_inputs(source, TEXT, exclude=[Path("2.txt").absolute()])] == [
        "1.txt:1"
    ]


def test_a_bad_csv_row_is_only_its_own_error():
    rows = ["a,1,2", 'b,"1,2', "c,3,4", 'd,"5",6', "e,1", "f,1,2,3", "g,,2", "h,1_0,2", "i,1e39,2", "j,7,8"]
    items = read("a.csv", "\n".join(["id,p,q", *rows]), PAIR, id_column="id")
    assert [item.source for item in items] == [f"a.csv:{line}" for line in range(2, 12)]
    assert [item.id for item in items] == ["a", None, *"cdefghij"]
    assert [row for row in values(items) if isinstance(row, list)] == [[1, 2], [3, 4], [5, 6], [7, 8]]
    causes = ["quote is not closed", "got 2", "got 4", '"p": it is empty', "not a number", "does not hold"]
    for item, cause in zip([item for item in items if item.error], causes, strict=True):
        assert cause in item.error


@pytest.mark.parametrize("first", ["1", "NA,NA", "oops,2", "1,"])
def test_a_bad_first_row_is_not_taken_for_a_title(first):
    bad, *rest = values(read("a.csv", f"{first}\n3,4\n5,6\n", PAIR))
    assert isinstance(bad, str) and rest == [[3, 4], [5, 6]]


def test_a_bad_json_line_is_only_its_own_error():
    lines = [
        '{"n": 1}',
        '{"n": 2, "body": "a"}',
        "{oops",
        '{"n": 4, "body": 5}',
        "",
        '{"BODY": "b", "n": "05"}',
    ]
    items = read("a.jsonl", "\r\n".join(lines), TEXT, columns="body", id_column="n")
    missing, a, broken, number, b = values(items)
    assert (a, b) == (["a"], ["b"]) and [item.id for item in items] == ["1", "2", None, "4", "05"]
    assert 'no "body"' in missing and "not JSON" in broken and "expected text" in number


def test_a_stray_object_among_bare_texts_loses_none_of_them():
    a, stray, c = values(read("a.jsonl", '"a"\n{"text": "b"}\n"c"\n', TEXT))
    assert (a, c) == (["a"], ["c"]) and "is an object" in stray


def test_json_keys_keep_their_order_and_lists_their_shape():
    assert values(read("a.jsonl", '{"a": 1, "b": 2}\n{"b": 4, "a": 3}\n', PAIR)) == [[1, 2], [3, 4]]
    (item,) = read("a.jsonl", '{"x": [[1, 2, 3], [4, 5, 6]], "y": 0}', [port("x", "uint8", "H", "W")])
    assert item.feed["x"].shape == (1, 2, 3) and item.feed["x"].dtype == np.uint8


@pytest.mark.parametrize(
    ("content", "inputs", "cause", "options", "expected"),
    [
        ("a;b\n1.234;2\n", PAIR, "may be 1.234 or 1234", {"decimal": ","}, [[1234, 2]]),
        ('a,b\n"1,250",2\n', PAIR, "give --decimal", {"decimal": ","}, [[1.25, 2]]),
        ("1,5\n2,5\n", [port("x", "float32")], "a row has 2", {"decimal": ","}, [[1.5], [2.5]]),
        ("0,1\n2,3\n", PAIR, "--header or --no-header", {"header": True}, [[2, 3]]),
        ("hello\nworld\n", TEXT, "may be a header or a row", {"header": False}, [["hello"], ["world"]]),
        ("a,b,c\n1,2,3\n", PAIR, 'takes 2 values for "x", but a row has 3', {"id_column": "a"}, [[2, 3]]),
        ("age,town,fare\n1,x,2\n", MIXED, '"city"', {"columns": ["age", "town", "fare"]}, [[1, "x", 2]]),
    ],
)
def test_what_is_ambiguous_is_refused_until_an_option_settles_it(content, inputs, cause, options, expected):
    (refusal,) = values(read("a.csv", content, inputs))
    assert cause in refusal
    assert values(read("a.csv", content, inputs, **options)) == expected


@pytest.mark.parametrize(
    ("name", "content", "inputs", "options", "cause"),
    [
        ("a.csv", "id,body\n1,a\n2,b\n", TEXT, {"columns": "bdy"}, 'did you mean "body"'),
        ("a.jsonl", '{"body": "a"}\n{"body": "b"}', TEXT, {"columns": "bdy"}, 'did you mean "body"'),
        ("a.csv", "text,text\na,b\n", TEXT, {}, "2 columns are called"),
        ("a.csv", "text\n", TEXT, {}, "no rows"),
        ("a.jsonl", '[\n"a",\n"b"\n]', TEXT, {}, "one value a line"),
        ("a.txt", "ant\nbee\n", PAIR, {}, "but the model takes"),
        ("a.txt", "\n", TEXT, {}, "no rows"),
    ],
)
def test_a_fault_of_the_whole_file_is_one_error(name, content, inputs, options, cause):
    (item,) = read(name, content, inputs, **options)
    assert item.source == name and cause in item.error


def test_a_folders_text_files_are_read_only_if_nothing_else_is():
    Path("labels.txt").write_text("ant\n")
    assert [item.source for item in read_inputs(".", TEXT)] == ["labels.txt:1"]
    np.save("a.npy", np.array(["bee"]))
    assert [item.source for item in read_inputs([".", "*"], TEXT)] == ["a.npy", "a.npy"]
