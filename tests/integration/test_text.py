"""Text through a real service: beside other requests, in a pipeline, and through a worker's death."""

import os
import signal

import numpy as np

from tests.support.models import write_config
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import codes, serve
from tests.support.text_models import embedding_of, encoder, score_of, text_folder


def test_folders_are_enough_and_streams_keep_their_order_through_a_kill(tmp_path):
    text_folder(tmp_path / "encoder")
    text_folder(tmp_path / "reranker", encoder(scores=True), pooling=None)
    texts = [" ".join("abcdefghij"[: number % 11]) for number in range(200)]
    with serve(tmp_path) as service, service.client() as client:
        scores = client.infer("reranker", {"query": "q", "text": ["a", "b"]})["score"]
        np.testing.assert_allclose(scores, [score_of("q", "a"), score_of("q", "b")], atol=1e-5)
        assert client.infer("encoder", {"text": []})["embedding"].shape == (0, 8)
        assert codes(client.map("encoder", [{"text": "a " * 99}, {"text": "a"}])) == ["too_large", "ok"]
        with client.stream("encoder") as stream:
            for number, text in enumerate(texts):
                stream.send({"text": [text, "z"]})
                if number == 100:
                    (tmp_path / "encoder" / "tokenizer.json").unlink()
                    os.kill(*service.worker_pids(), signal.SIGKILL)
        expected = {text: [embedding_of(text), embedding_of("z")] for text in set(texts)}
        found = [result.outputs["embedding"] for result in stream.results()]
        np.testing.assert_allclose(found, [expected[text] for text in texts], atol=1e-5)


def test_a_pipeline_s_node_may_be_given_text(tmp_path):
    text_folder(tmp_path / "encoder")
    nodes = {"embed": {"model": "encoder"}, "same": step("same", "embed.embedding")}
    config = write_config(tmp_path, models={"encoder": {"path": "encoder"}}, pipelines={"p": pipeline(nodes)})
    with serve(config) as service, service.client() as client:
        np.testing.assert_allclose(client.infer("p", ["a b"])["y"], [embedding_of("a b")], atol=1e-5)
