"""Text through a real service: beside other requests, in a pipeline, and through a worker's death."""

import os
import shutil
import signal
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from inferlane_schemas.config.hub import fetch
from inferlane_schemas.config.load import load_sources
from inferlane_schemas.errors import SetupError
from tests.support.models import write_config
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import codes, output, refusal, serve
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


def test_check_says_how_text_is_taken_and_a_flag_says_how_to_pool(tmp_path):
    folder = text_folder(tmp_path / "plain", pooling=None)
    assert "no text: its folder does not say how to pool" in output("check", folder)
    assert '"embedding" [N,8] by mean pooling, normalised' in output(
        "check", folder, "--pooling", "mean", "--normalize"
    )
    assert "or set text.pooling" in refusal("check", text_folder(tmp_path / "whole"), "--pooling", "cls")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for huggingface_hub's download, which it holds to the patterns asked for."""
    published, asked = text_folder(tmp_path / "published"), []
    for name in ("model.safetensors", "onnx/model_quantized.onnx", "onnx/model.onnx_data"):
        (published / name).touch()

    def download(repository, revision, allow_patterns):
        asked.append((repository, revision))
        names = [path.relative_to(published).as_posix() for path in published.rglob("*.*")]
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (copy := tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(published / name, copy)
        return tmp_path / "cache"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    fetch.cache_clear()
    yield asked
    fetch.cache_clear()


def test_a_hub_address_fetches_one_model_and_its_side_files_once(tmp_path, hub):
    config = write_config(tmp_path, models={"e": {"path": "hf://owner/tiny@v2"}})
    paths = [
        load_sources([Path("hf://owner/tiny@v2")]).models["tiny"].path,
        load_sources([config]).models["e"].path,
    ]
    assert paths == [tmp_path / "cache/onnx/model.onnx"] * 2 and hub == [("owner/tiny", "v2")]
    fetched = {path.relative_to(tmp_path / "cache").as_posix() for path in (tmp_path / "cache").rglob("*.*")}
    assert fetched == {
        *("config.json", "tokenizer.json", "tokenizer_config.json", "modules.json", "1_Pooling/config.json"),
        *("onnx/model.onnx", "onnx/model.onnx_data"),
    }
    assert fetch(Path("hf://owner/tiny/onnx/model_quantized.onnx"))[1].name == "model_quantized.onnx"


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://tiny", "write hf://OWNER/NAME"),
        ("hf://a/b/../c.onnx", "write hf://"),
        ("hf://a/b/c.onnx", "has no c.onnx"),
    ],
)
def test_a_bad_hub_address_is_refused(hub, address, cause):
    with pytest.raises(SetupError, match=cause):
        load_sources([Path(address)])
