from pathlib import Path

import pytest

from inferlane_schemas.config.load import load_sources
from inferlane_schemas.config.toml import load_config
from inferlane_schemas.errors import SetupError

MODEL = '[models.net]\npath = "net.onnx"\n'


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "service.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return load


def test_paths_are_relative_to_the_file(load, tmp_path):
    config = load(MODEL + '[security]\nkey = "/keys/broker"\nclients = ["clients"]')
    assert config.models["net"].path == tmp_path / "net.onnx"
    assert (config.security.key, config.security.clients) == (Path("/keys/broker"), [tmp_path / "clients"])


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load("\ufeff" + MODEL.replace("\n", "\r\n")) == load(MODEL)


def test_no_request_may_be_larger_than_the_queues(load):
    assert load("[broker]\nmax_queue_mb = 8").broker.limits().request_bytes == 8 << 20


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        (MODEL + "max_bach = 8", ['"max_bach"', "[models.net]", 'did you mean "max_batch"?']),
        ('[model.net]\npath = "a"', ["at the top level", 'did you mean "models"?']),
        (MODEL + "[models.net.images.x]\ncolour = 'rgb'", ["[models.net.images.x]", '"color"?']),
        (MODEL + "padding = { bucket = [8] }", ["[models.net.padding]", '"buckets"?']),
        (MODEL + 'batch_strategy = "Upper"', ["models.net.batch_strategy", '"upper"?']),
        (MODEL + 'precision = "BF16"', ["models.net.precision", '"bf16"?']),
        (MODEL + 'max_error = "5%"', ["Expected `float`, got `str` for max_error"]),
        (MODEL + "max_error = 5", ["<= 1", "max_error"]),
        (MODEL + 'max_batch = "8"', ["got `str`", "max_batch", "[models.net]"]),
        (MODEL + "max_batch = 0", [">= 1", "max_batch"]),
        (MODEL + "max_wait_ms = nan", ["max_wait_ms"]),
        (MODEL + "batch_sizes = []", ["batch_sizes"]),
        (MODEL + "max_batch = 4\nbatch_sizes = [8]", ["goes up to 8", "max_batch is 4", "[models.net]"]),
        (MODEL + 'batching = "off"\nbatch_sizes = [8]', ["remove batch_sizes"]),
        ("[models.net]\nmax_batch = 4", ["`path`", "[models.net]"]),
        ("[models.net]\npath = 3", ["a path in quotes"]),
        ("[broker]\nworker_timeout_s = 0", ["worker_timeout_s", "[broker]"]),
        (f'[models.{"n" * 300}]\npath = "a"', ["the limit is 256"]),
        (MODEL + "max_batch =", ["not valid TOML"]),
        (MODEL.encode("utf-16"), ["save it as UTF-8"]),
    ],
    ids=lambda value: "" if isinstance(value, list) else repr(value[-24:]),
)
def test_a_fault_is_named_with_its_file_and_place(load, content, parts):
    with pytest.raises(SetupError) as caught:
        load(content)
    assert [part for part in ["service.toml", *parts] if part not in str(caught.value)] == []


def test_a_model_file_is_named_by_its_stem():
    assert load_sources([Path("a/net.v2.onnx")]).models["net.v2"].path == Path("a/net.v2.onnx").absolute()


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        (["a/net.onnx", "b/net.onnx"], 'both be called "net"'),
        (["net.onnx", "service.toml"], "either model files or one configuration"),
        (["absent.toml"], "cannot read configuration .*absent.toml"),
    ],
)
def test_sources_that_cannot_be_served(sources, cause, tmp_path):
    with pytest.raises(SetupError, match=cause):
        load_sources([tmp_path / source for source in sources])
