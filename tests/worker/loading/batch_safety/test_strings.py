"""The string operators in scikit-learn's exports: the graph rules against bare onnxruntime."""

import numpy as np

from inferlane_worker.loading.batch_safety.verdict import judge
from inferlane_worker.models.files.ports import input_ports
from tests.support.graphs import assert_rows_independent, bare, load, parse

LOWER = 'case_change_action="LOWER", locale="C.UTF-8"'
TOKENIZER = 'com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="#", tokenexp="[a-z]+">'
TEXTS = np.array(["The", "", "a black CAT", "Été"], dtype=object)


def graph_of(body):
    return parse(f"(string[N] x) => (string[] y) {{ {body} }}")


def test_a_change_of_case_is_batched(tmp_path):
    graph = graph_of(f"y = StringNormalizer<{LOWER}>(x)")
    verdict = load(graph, tmp_path).verdict
    assert verdict.batched
    assert_rows_independent(bare(graph), verdict, {"x": TEXTS})


def test_removing_stop_words_removes_rows():
    graph = graph_of(f'y = StringNormalizer<{LOWER}, stopwords=["the"]>(x)')
    verdict = judge(graph, input_ports(graph))
    assert not verdict.batched and "stop words" in verdict.reason
    assert len(bare(graph)({"x": TEXTS})["y"]) < len(TEXTS)


def test_the_tokenizer_of_tf_idf_is_refused_for_its_padding():
    graph = graph_of(f"lower = StringNormalizer<{LOWER}>(x) y = {TOKENIZER}(lower)")
    verdict = judge(graph, input_ports(graph))
    assert not verdict.batched and "longest row" in verdict.reason
    run = bare(graph)
    assert run({"x": TEXTS[:1]})["y"][0].tolist() == ["the"]
    assert run({"x": TEXTS})["y"][0].tolist() == ["the", "#", "#"]
