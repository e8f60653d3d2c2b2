"""Text through the gateway: OpenAI's routes with the real client, reranking, and Triton's routes."""

import base64
import gzip
import http.client
import json
import os
from contextlib import closing

import numpy as np
import openai
import pytest

from tests.support import graphs
from tests.support.gateway import OIP, call, serve_with_gateway
from tests.support.gateway_triton import Triton
from tests.support.service import frozen, until
from tests.support.text_models import MAX_TOKENS, embedding_of, encoder, score_of, text_folder, tokens_of

CONFIG = """
gateway.max_request_mb = 4

[models]
encoder.path = "encoder"
reranker.path = "reranker"
unpooled.path = "unpooled"
mlp.path = "mlp.onnx"

[pipelines.wrapped]
inputs = ["text"]
outputs = { embedding = "embed.embedding" }
nodes.embed = { model = "encoder", inputs = { text = "text" } }

[pipelines.misshapen]
inputs = ["text"]
outputs = { embedding = "rank.score" }
nodes.rank = { model = "reranker", inputs = { query = "text", text = "text" } }
"""
TOKEN = {"Authorization": "Bearer s3cret"}
TEXTS = ["a b c", "", "д 家 🙂", "z " * 40]
LONG = "a " * 100
DOCUMENTS = ["a b", "c", "d e f", "ж", "c"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    text_folder(folder / "encoder", config_sentence_transformers={"prompts": {"query": "q : "}})
    text_folder(folder / "reranker", encoder(scores=True), pooling=None)
    text_folder(folder / "unpooled", pooling=None)
    graphs.save(graphs.mlp(), folder, "mlp")
    (folder / "config.toml").write_text(CONFIG)
    environment = os.environ | {"INFERLANE_TOKEN": "s3cret"}
    with serve_with_gateway(folder / "config.toml", *OIP, env=environment) as service:
        yield service


@pytest.fixture(scope="module")
def client(service):
    url, direct = f"http://{service.at['http']}/v1", openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="s3cret", max_retries=0, http_client=direct) as client:
        yield client


@pytest.fixture
def post(service):
    return lambda path, body, **headers: call(service.at["http"], "POST", path, body, TOKEN | headers)


def assert_embeds(response, texts):
    assert [item.index for item in response.data] == list(range(len(texts)))
    expected = {text: embedding_of(text) for text in set(texts)}
    found = [item.embedding for item in response.data]
    np.testing.assert_allclose(found, [expected[text] for text in texts], atol=1e-5)


# Unless it is told a format, the client asks for base64 and decodes it.
@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
@pytest.mark.parametrize(
    ("given", "texts"),
    [
        ("a b", ["a b"]),
        (TEXTS, TEXTS),
        (tokens_of("a b"), ["a b"]),
        ([tokens_of(text) for text in TEXTS], TEXTS),
        # More than one piece of a response.
        (TEXTS[:3] * 170, TEXTS[:3] * 170),
    ],
)
def test_each_form_of_input_in_each_encoding(client, given, texts, encoding):
    response = client.embeddings.create(model="encoder", input=given, user="someone", **encoding)
    assert_embeds(response, texts)
    assert (response.object, response.model, response.data[0].object) == ("list", "encoder", "embedding")
    tokens = sum(len(tokens_of(text)) for text in texts)
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (tokens, tokens)


def test_base64_is_little_endian_float32_and_a_body_may_be_compressed(post):
    body = json.dumps({"model": "encoder", "input": "a", "encoding_format": "base64"}).encode()
    _, response = post("/v1/embeddings", gzip.compress(body), **{"Content-Encoding": "gzip"})
    vector = np.frombuffer(base64.b64decode(response["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(vector, embedding_of("a"), atol=1e-5)


def test_truncate_prompt_and_the_model_s_own_dimensions(client):
    cut = client.embeddings.create(model="encoder", input=LONG, extra_body={"truncate": True})
    assert_embeds(cut, ["a " * (MAX_TOKENS - 2)])
    assert cut.usage.total_tokens == MAX_TOKENS
    keys = {"prompt": "query", "priority": 3, "deadline_ms": 60_000}
    assert_embeds(
        client.embeddings.create(model="encoder", input="a", dimensions=8, extra_body=keys), ["q : a"]
    )


def test_a_pipeline_from_text_to_embedding(client):
    response = client.embeddings.create(model="wrapped", input=TEXTS)
    assert_embeds(response, TEXTS)
    assert response.usage.total_tokens == 0


@pytest.mark.parametrize(
    ("keys", "status", "code", "words"),
    [
        ({"input": ["a", LONG]}, 400, "too_large", "text 1 has 102"),
        ({"input": ["a"] * 4097}, 400, "too_large", "4097 texts"),
        ({"input": [[]] * 140_000}, 400, "too_large", "too many values"),
        ({"input": "a" * (5 << 20)}, 413, "request_too_large", "max_request_mb"),
        ({"input": []}, 400, "invalid_input", "empty list"),
        ({"input": ["a", 1]}, 400, "invalid_input", "mixes"),
        ({"input": [[]]}, 400, "invalid_input", "no tokens"),
        ({"input": [50_000]}, 400, "invalid_input", "use its own tokenizer"),
        ({"input": [2**70]}, 400, "invalid_input", "$.input[0]"),
        ({"input": None}, 400, "invalid_input", "$.input"),
        ({"encoding_format": "int8"}, 400, "invalid_input", "$.encoding_format"),
        ({"dimensions": 4}, 400, "invalid_input", "gives 8 dimensions, not 4"),
        ({"prompt": "querry"}, 400, "invalid_input", 'did you mean "query"'),
        ({"input\ntype": "query"}, 400, "invalid_input", "unknown field `input\\ntype`"),
        ({"model": "encodr"}, 404, "model_not_found", 'did you mean "encoder"'),
        ({"model": "reranker"}, 400, "invalid_input", "POST to /v1/rerank"),
        ({"model": "mlp"}, 400, "invalid_input", "takes no text"),
        ({"model": "unpooled"}, 400, "invalid_input", "pooling"),
        ({"model": "wrapped", "dimensions": 4}, 400, "invalid_input", "gives 8 dimensions"),
        ({"model": "wrapped", "input": [2, 3]}, 400, "invalid_input", "takes strings"),
        ({"model": "wrapped", "truncate": True}, 400, "invalid_input", "truncate"),
        ({"model": "misshapen"}, 500, "model_failed", "expected floats of shape [1,D]"),
    ],
)
def test_errors_have_openai_s_form(client, keys, status, code, words):
    with pytest.raises(openai.APIStatusError) as caught:
        client.embeddings.create(model="encoder", input="a", extra_body=keys)
    error = caught.value
    assert (error.status_code, error.code) == (status, code)
    assert error.type == ("server_error" if status == 500 else "invalid_request_error")
    assert words in error.body["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[" * 300_000, b'{"model": "encoder", "input": "\\ud800"}', b'{"input": "' + b'\\"' * 200_000],
    ids=["empty", "nested", "surrogate", "unclosed"],
)
def test_a_body_that_is_not_json(post, body):
    status, response = post("/v1/embeddings", body)
    assert status == 400 and "is not a request for embeddings" in response["error"]["message"]


def test_the_models_that_take_text_are_listed(client, post):
    assert {model.id for model in client.models.list()} == {"encoder", "reranker", "wrapped", "misshapen"}
    model = client.models.retrieve("encoder")
    assert (model.id, model.object) == ("encoder", "model")
    for name, words in (("mlp", "takes no text"), ("owner/name", "no model is called")):
        with pytest.raises(openai.NotFoundError, match=words):
            client.models.retrieve(name)
    status, response = post("/v1/chat/completions", {})
    assert status == 404 and "POST /v1/embeddings" in response["error"]["message"]


@pytest.mark.parametrize(
    "route",
    ["POST /v1/embeddings", "POST /v1/rerank", "POST /v2/rerank", "GET /v1/models", "GET /v1/models/mlp"],
)
def test_each_route_needs_the_token(service, route):
    status, response = call(service.at["http"], *route.split(), headers={"Authorization": "Bearer wrong"})
    assert (status, response["error"]["code"]) == (401, "invalid_api_key")


def test_a_deadline_ends_a_request_and_a_disconnect_withdraws_one(service, post):
    body = {"model": "encoder", "input": "a"}
    with frozen(*service.worker_pids()):
        status, response = post("/v1/embeddings", body | {"deadline_ms": 30})
        assert (status, response["error"]["code"]) == (504, "deadline_exceeded")
        before = service.status()["received"]
        with closing(http.client.HTTPConnection(service.at["http"])) as connection:
            connection.request("POST", "/v1/embeddings", json.dumps(body), TOKEN)
            until(lambda: service.status()["received"] > before)
        until(lambda: service.status()["pending"] == 0)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking_gives_probabilities_best_first(post, path):
    status, response = post(path, {"model": "reranker", "query": "q", "documents": DOCUMENTS})
    assert status == 200
    expected = [1 / (1 + np.exp(-score_of("q", text))) for text in DOCUMENTS]
    results = response["results"]
    assert sorted(result["index"] for result in results) == list(range(len(DOCUMENTS)))
    scores = [result["relevance_score"] for result in results]
    np.testing.assert_allclose(scores, [expected[result["index"]] for result in results], atol=1e-5)
    assert scores == sorted(scores, reverse=True)
    assert set(results[0]) == {"index", "relevance_score"}
    assert response["meta"]["tokens"]["input_tokens"] == sum(4 + len(text.split()) for text in DOCUMENTS)


def test_the_best_documents_are_returned_whole(post):
    # An unknown word is one token, and this one makes the response longer than a piece.
    texts = [f"{letter} {'x' * 100_000}" for letter in "abcd"]
    documents = [texts[0], *({"text": text, "id": 7} for text in texts[1:])]
    body = {"model": "reranker", "query": "q", "documents": documents, "top_n": 2, "return_documents": True}
    best = sorted(range(4), key=lambda index: -score_of("q", texts[index]))[:2]
    results = post("/v1/rerank", body)[1]["results"]
    assert [(each["index"], each["document"]) for each in results] == [(n, {"text": texts[n]}) for n in best]
    assert post("/v1/rerank", body | {"documents": []})[1]["results"] == []


@pytest.mark.parametrize("key", [{"truncate": True}, {"max_tokens_per_doc": 4096}, {"max_chunks_per_doc": 1}])
def test_a_long_document_is_cut_on_request(post, key):
    _, response = post("/v2/rerank", {"model": "reranker", "query": "q", "documents": [LONG], **key})
    expected = 1 / (1 + np.exp(-score_of("q", "a " * (MAX_TOKENS - 4))))
    assert response["results"][0]["relevance_score"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"documents": [LONG]}, '"truncate": true'),
        ({"documents": [{"title": "a"}]}, "missing required field `text`"),
        ({"top_n": 0}, "$.top_n"),
        ({"max_tokens_per_doc": 8}, "its own limit of 64 tokens"),
        ({"max_chunks_per_doc": 10}, "can only be 1"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"model": "encoder"}, "POST to /v1/embeddings"),
    ],
)
def test_reranking_refuses_what_it_cannot_do(post, keys, words):
    status, response = post("/v1/rerank", {"model": "reranker", "query": "q", "documents": ["a"]} | keys)
    assert status == 400 and words in response["error"]["message"]


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_triton_s_clients_send_text_as_bytes(service, transport):
    headers, text = {"authorization": "Bearer s3cret"}, np.array(TEXTS, object)
    with closing(Triton(transport, service.at)) as triton:
        for shaped in (text, text[:, None]):
            found = triton.infer("encoder", {"text": shaped}, headers=headers).as_numpy("embedding")
            np.testing.assert_allclose(found, [embedding_of(each) for each in TEXTS], atol=1e-5)
        feed = {"query": np.array(["q"], object), "text": text[:1], "truncate": np.array([True])}
        scores = triton.infer("reranker", feed, headers=headers).as_numpy("score")
        np.testing.assert_allclose(scores, [score_of("q", TEXTS[0])], atol=1e-5)
