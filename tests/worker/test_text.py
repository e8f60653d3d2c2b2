"""Text through a worker's core: each answer equals that of bare onnxruntime for the text alone."""

import random

import numpy as np
import pytest

from inferlane_schemas.arrays.values import pack_values
from inferlane_schemas.config.tables import ModelConfig, TextConfig
from inferlane_schemas.errors import SetupError
from inferlane_schemas.wire.worker import Job, Jobs
from inferlane_worker.batching import text_intake
from inferlane_worker.loading.load import load_model
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from tests.support.graphs import parse
from tests.support.text_models import (
    MAX_TOKENS,
    WORDS,
    embedding_of,
    encoder,
    raw_output,
    score_of,
    text_folder,
    tokens_of,
)
from tests.support.worker_jobs import JobRig

LONG = "a " * MAX_TOKENS


def served(folder, text=None, **config):
    table = ModelConfig(folder / "onnx" / "model.onnx", text=text and TextConfig(**text), **config)
    return JobRig(load_model("m", table, "cpu", 1))


def ask(rig, **feed):
    return rig.answers(pack_values(feed))[0]


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    prompts = {"prompts": {"query": "q : "}}
    return served(text_folder(tmp_path_factory.mktemp("text"), config_sentence_transformers=prompts))


@pytest.mark.parametrize(
    ("model", "config"),
    [
        (encoder(), {}),
        (encoder(), {"batching": "off"}),
        (encoder(), {"batch_sizes": [4]}),
        (encoder(leaks=True), {}),
    ],
    ids=["padded", "unbatched", "filled", "leaking"],
)
def test_each_text_gets_its_own_answer_whatever_shares_its_batch(tmp_path, model, config):
    rig, rng = served(text_folder(tmp_path, model), **config), random.Random(0)
    requests = [
        [" ".join(rng.choices(WORDS[4:], k=rng.randint(0, 30))) for _ in range(n)] for n in (1, 9, 0, 1, 20)
    ]
    answers = rig.answers(*(pack_values({"text": texts}) for texts in requests))
    for texts, answer in zip(requests, answers, strict=True):
        assert list(answer) == ["embedding"] and answer["embedding"].shape == (len(texts), 8)
        close(answer["embedding"], np.reshape([embedding_of(text, model) for text in texts], (-1, 8)))
    assert (max(rig.batches) > 1) == ("batching" not in config)


def test_short_texts_are_not_padded_to_a_long_one_and_a_batch_keeps_to_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(text_intake, "_TOKEN_BUDGET", 128)
    rig = served(text_folder(tmp_path), max_wait_ms=1.0)
    ask(rig, text=["a b"] * 31 + ["a " * 60] * 3)
    assert {length for _, length in rig.shapes} == {4, 62}
    assert max(rows * length for rows, length in rig.shapes) <= 128 and max(rig.batches) > 4


def test_a_graph_of_one_length_is_given_that_length(tmp_path):
    rig = served(text_folder(tmp_path, encoder(length=16)))
    close(ask(rig, text=["a", "b c d"])["embedding"], [embedding_of("a"), embedding_of("b c d")])
    assert "takes 16 tokens" in ask(rig, text="a " * 15).message


def test_any_script_emoji_and_empty_text_work_and_tokens_still_do(rig):
    texts = ["", "д ж", "家", "\N{GRINNING FACE}"]
    close(ask(rig, text=texts)["embedding"], [embedding_of(text) for text in texts])
    close(rig.answers(pack_values({"": "a b"}))[0]["embedding"], [embedding_of("a b")])
    ones = np.ones((1, 3), np.int64)
    close(
        ask(rig, input_ids=ones * 5, attention_mask=ones, token_type_ids=ones * 0)["hidden"][0],
        raw_output([5] * 3),
    )


def test_options_give_a_prompt_counts_of_tokens_and_rows_of_tokens(rig):
    found = ask(rig, text=["a", "b c"], prompt="query", count_tokens=True)
    close(found["embedding"], [embedding_of("q : a"), embedding_of("q : b c")])
    assert found["tokens"].tolist() == [5, 6]
    found = ask(rig, token_ids=[2, 5, 3, 7], lengths=[3, 1])
    close(found["embedding"], [embedding_of([2, 5, 3]), embedding_of([7])])


def test_text_past_the_limit_is_refused_unless_cutting_is_asked_for(rig, tmp_path):
    cut = [embedding_of("a " * (MAX_TOKENS - 2))]
    refusal = ask(rig, text=["a", LONG])
    assert (refusal.code, "text 1 has 66" in refusal.message) == ("too_large", True)
    alone = ask(rig, text=LONG).message
    assert all(part in alone for part in ("the text has 66", "--truncate", "not a pipeline"))
    close(ask(rig, text=LONG, truncate=True)["embedding"], cut)
    close(ask(rig, token_ids=tokens_of(LONG), truncate=True)["embedding"], cut)
    cutting = served(text_folder(tmp_path), {"truncate": True})
    close(ask(cutting, text=LONG)["embedding"], cut)
    assert ask(cutting, text=LONG, truncate=False).code == "too_large"


@pytest.mark.parametrize(
    ("feed", "code", "cause"),
    [
        ({"text": [1, 2]}, "invalid_input", "a string or a list of strings"),
        ({"txt": "a"}, "invalid_input", 'did you mean "text"'),
        ({"text": "a", "prompt": "passage"}, "invalid_input", "has no prompt"),
        ({"text": "a", "truncate": "yes"}, "invalid_input", "True or False"),
        ({"token_ids": [len(WORDS)]}, "invalid_input", "its own tokenizer"),
        ({"token_ids": [1, 2], "lengths": [3]}, "invalid_input", "do not add up"),
        ({"token_ids": [1], "lengths": [1, 0]}, "invalid_input", "no tokens for text 1"),
        ({"text": ["a"] * 4097}, "too_large", "4096 texts"),
        ({"text": "a" * (5 << 20), "truncate": True}, "too_large", "4 MiB"),
    ],
)
def test_a_bad_request_fails_alone(rig, feed, code, cause):
    bad, good = rig.answers(pack_values(feed), pack_values({"text": "a"}))
    assert bad.code == code and cause in bad.message
    close(good["embedding"], [embedding_of("a")])


@pytest.mark.parametrize(
    ("said", "pool"),
    [("cls_token", lambda h: h[0]), ("max_tokens", lambda h: h.max(axis=0)), ("lasttoken", lambda h: h[-1])],
)
def test_pooling_is_the_folder_s(tmp_path, said, pool):
    texts = ["a b c d e f g h i j k l m n o", "z y x w v u t s r q p o n m l k"]
    found = ask(served(text_folder(tmp_path, pooling=said, modules=["Pooling"]), max_wait_ms=1.0), text=texts)
    close(found["embedding"], [pool(raw_output(tokens_of(text))) for text in texts])


def test_a_cross_encoder_scores_each_text_against_the_query(tmp_path):
    rig, texts = served(text_folder(tmp_path, encoder(scores=True), pooling=None)), ["a b", "", "c d e f"]
    close(ask(rig, query="q r", text=texts)["score"], [score_of("q r", text) for text in texts])
    close(ask(rig, query=["q", "r"], text=["a", "b"])["score"], [score_of("q", "a"), score_of("r", "b")])
    assert 'missing input "query"' in ask(rig, text=texts).message


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ({"pooling": None}, "set text.pooling or --pooling"),
        ({"pooling": "mean_sqrt_len_tokens"}, "cannot pool as"),
        ({"modules": ["Pooling", "Dense"]}, 'module "Dense" is not in the graph'),
        ({"config": {}, "tokenizer_config": {"model_max_length": 1e30}}, "set text.max_tokens"),
        ({"tokenizer": {"model": 1}}, "tokenizer.json cannot be read"),
    ],
)
def test_text_is_refused_where_the_folder_does_not_say_enough(tmp_path, folder, cause):
    rig = served(text_folder(tmp_path, **folder))
    assert cause in ask(rig, text="a").message and cause in rig.replica.info().text.refusal
    with pytest.raises(SetupError, match="cannot take text"):
        served(tmp_path, {"truncate": True})


def test_a_table_says_what_the_folder_does_not(tmp_path):
    rig = served(text_folder(tmp_path, pooling=None), {"pooling": "mean", "normalize": True, "max_tokens": 8})
    close(ask(rig, text="a b")["embedding"], [embedding_of("a b")])
    assert ask(rig, text="a " * 7).code == "too_large"


def test_a_graph_s_own_string_input_is_not_taken_for_text(tmp_path):
    model = parse("(int64[N,S] input_ids, string[N] text) => (string[N] y) { y = Identity(text) }")
    assert ask(served(text_folder(tmp_path, model)), input_ids=[[1]], text=["en"])["y"].tolist() == ["en"]


@pytest.mark.parametrize(("kind", "mean"), [("bert", 1), ("xlm-roberta", 3)])
def test_positions_start_where_the_architecture_s_do(tmp_path, kind, mean):
    text = "(int64[N,S] input_ids, int64[N,S] position_ids) => (float[N,S,1] y)"
    model = parse(text + "{ p = Cast<to=1>(position_ids) y = Unsqueeze(p, two) }", two=[2])
    folder = text_folder(tmp_path, model, modules=["Pooling"], config={"model_type": kind})
    assert ask(served(folder), text="a")["embedding"].tolist() == [[mean]]


def test_the_tokenizer_s_own_settings_apply_or_refuse_text(tmp_path):
    settings = {"model_max_length": 4, "truncation_side": "left"}
    rig = served(text_folder(tmp_path / "left", tokenizer_config=settings))
    close(ask(rig, text="a b c d", truncate=True)["embedding"], [embedding_of("c d")])
    rig = served(text_folder(tmp_path / "eos", tokenizer_config={"add_eos_token": True, "eos_token": "</s>"}))
    assert "adds no such token" in ask(rig, text="a").message


def test_an_output_without_a_vector_for_each_token_is_not_pooled(tmp_path):
    text = "(int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,1,1] y)"
    model = parse(text + "{ f = Cast<to=1>(input_ids) m = ReduceMax(f, one) y = Unsqueeze(m, one) }", one=[1])
    assert "cannot be pooled" in ask(served(text_folder(tmp_path, model)), text="a").message


def test_at_twice_capacity_requests_of_many_texts_are_finished_and_not_only_begun(tmp_path):
    """On a fake clock, a request is 0.1 s of work. One comes every 0.05 s, and is due in 0.5 s."""
    rig, now, sent, answered = served(text_folder(tmp_path)), 0.0, 0, 0
    tensors, parts = pack_values({"text": ["a b c d e f"] * 20})
    while now < 5:
        while sent * 0.05 <= now:
            rig.worker.on_jobs(rig.broker, Jobs([Job(sent, "m", 1, tensors, 500.0)]), parts, sent * 0.05)
            sent += 1
        if not (batch := rig.worker.next_batch(now, hurry=True)):
            now = sent * 0.05
            continue
        rig.worker.begin(batch, now)
        result = run(assemble(batch, float), float)
        result.total_s = batch.rows * 0.005
        rig.worker.finish(batch, result, now := now + result.total_s)
        answered += sum(not answer.error for answer in rig.broker.answers)
        rig.worker.outgoing(rig.broker)
    assert answered >= 45
