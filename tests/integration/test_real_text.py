"""Real text models, served from their folders, against their makers' own code."""

import os

import numpy as np
import pytest
from openai import OpenAI

from tests.support import real_models
from tests.support.gateway import addresses
from tests.support.service import fails, output, serve

pytestmark = [pytest.mark.external, pytest.mark.timeout(900)]


def test_embeddings_and_scores_equal_the_makers():
    makers, folders = real_models.makers_text(), (real_models.minilm_folder(), real_models.reranker())
    texts, (queries, passages) = makers["texts"], zip(*makers["pairs"], strict=True)
    with serve(*folders, "--http", "127.0.0.1:0") as service, service.client() as client:
        assert all(service.model(folder.name)["info"]["batched"] for folder in folders)
        with fails("too_large", "takes 256 tokens"):
            client.infer("all-MiniLM-L6-v2", {"text": texts})
        together = client.infer("all-MiniLM-L6-v2", {"text": texts, "truncate": True})["embedding"]
        scores = client.infer("reranker", {"query": queries, "text": passages, "truncate": True})["score"]
        with OpenAI(base_url=f"http://{addresses(service)['http']}/v1", api_key="unused") as openai:
            reply = openai.embeddings.create(
                model="all-MiniLM-L6-v2", input=texts, extra_body={"truncate": True}
            )
    for found in (together, [each.embedding for each in reply.data]):
        np.testing.assert_allclose(found, makers["embeddings"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(scores, makers["scores"], rtol=0, atol=1e-4)


def test_a_model_is_fetched_from_the_hub():
    environment = os.environ | {"HF_HUB_CACHE": str(real_models.HUB_CACHE)}
    shown = output("check", "hf://Xenova/all-MiniLM-L6-v2", "--pooling", "mean", env=environment, timeout=600)
    assert 'gives "embedding" [N,384] by mean pooling' in shown
