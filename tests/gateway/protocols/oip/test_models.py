"""Versions and metadata, and models that are added, replaced and removed while the gateway runs."""

import ast
import asyncio
from contextlib import closing

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from inferlane import AsyncClient, InferenceError
from inferlane_gateway.forwarding import model_cache
from inferlane_gateway.forwarding.forwarder import Forwarder, Outcome
from inferlane_gateway.forwarding.sequences import StreamPosition
from inferlane_gateway.forwarding.streams import Request
from inferlane_gateway.protocols.oip.metadata import metadata_literal
from inferlane_gateway.protocols.oip.service import Service
from inferlane_schemas.config.tables import GatewayConfig
from tests.support.gateway import gateway_in_thread
from tests.support.gateway_triton import MODULES, Triton
from tests.support.graphs import assert_same, normal

# As Ultralytics' exporter writes them: `str` of each value.
EXPORTED = {
    "description": 'Ultralytics\' "best" model\n',
    "stride": "32",
    "task": "detect",
    "batch": "1",
    "imgsz": "[640, 640]",
    "names": "{0: 'person', 1: 'Füße'}",
    "end2end": "False",
}
READ = EXPORTED | {"imgsz": [640, 640], "names": {0: "person", 1: "Füße"}, "end2end": False}


class EditedClient(AsyncClient):
    """Reports the broker's models with `changes` made to their descriptions. None leaves a model out."""

    def __init__(self, endpoint, changes):
        super().__init__(endpoint)
        self.changes = changes

    async def status(self, timeout_s=None):
        status = await super().status(timeout_s)
        status["models"] = [
            model | {"info": model["info"] | change}
            for model in status["models"]
            if (change := self.changes.get(model["name"], {})) is not None
        ]
        return status


@pytest.fixture(params=MODULES)
def edited(request, gateway):
    changes = {"mlp": {"repository_version": 7, "metadata": list(EXPORTED.items())}}
    with (
        gateway_in_thread(EditedClient(gateway.endpoint, changes)) as at,
        closing(Triton(request.param, at)) as triton,
    ):
        yield triton, changes


def config_of(triton, model):
    config = triton.client.get_model_config(model, **triton.as_json)
    return config.get("config", config)


def test_a_repository_version_is_reported_and_followed(edited, mlp):
    (triton, changes), x = edited, normal(2, 8)
    client, as_json = triton.client, triton.as_json
    for number, old in ((7, "1"), (12, "7")):
        changes["mlp"]["repository_version"], version = number, str(number)
        for asked in (version, ""):
            result = triton.infer("mlp", {"x": x}, model_version=asked)
            assert result.get_response(**as_json)["model_version"] == version
            assert_same(result.as_numpy("y"), mlp(x))
        assert client.get_model_metadata("mlp", version, **as_json)["versions"] == [version]
        assert list(map(int, config_of(triton, "mlp")["version_policy"]["specific"]["versions"])) == [number]
        index = client.get_model_repository_index(**as_json)
        assert {"name": "mlp", "version": version, "state": "READY"} in (
            index["models"] if as_json else index
        )
        assert client.is_model_ready("mlp", version) and not client.is_model_ready("mlp", old)
        with pytest.raises(InferenceServerException, match=f'no version "{old}"; ask for {version}'):
            triton.infer("mlp", {"x": x}, model_version=old)


def test_a_model_with_rows_on_another_axis_reports_its_whole_shape(edited):
    triton, changes = edited
    changes["mlp"] = {"other_row_axes": [("y", 1)]}
    config = config_of(triton, "mlp")
    assert not config.get("max_batch_size") and list(map(int, config["input"][0]["dims"])) == [-1, 8]


def test_the_config_has_the_metadata_that_ultralytics_reads(edited):
    triton, _ = edited
    assert ast.literal_eval(config_of(triton, "mlp")["parameters"]["metadata"]["string_value"]) == READ
    assert not config_of(triton, "yolo").get("parameters")


@pytest.mark.parametrize(
    "text",
    ["print(1)", "'print(1)'", "b'print(1)'", "[1e999]", "[" * 500, "\0", "{[]: 1}", hex(1 << 20_000)],
    ids=lambda text: ascii(text[:12]),
)
def test_metadata_that_is_not_a_literal_is_left_out(text):
    assert ast.literal_eval(metadata_literal([*EXPORTED.items(), ("kpt_shape", text)])) == READ
    assert metadata_literal(list((EXPORTED | {"names": text}).items())) is None


def with_forwarder(gateway, changes, test):
    async def run():
        async with EditedClient(gateway.endpoint, changes) as client, asyncio.timeout(30):
            forwarder = Forwarder(client, GatewayConfig())
            await forwarder.models.refresh()
            await test(forwarder)
            await forwarder.streams.end_all(5)

    asyncio.run(run())


async def infer(forwarder, model, position=None):
    with forwarder.budget.admit() as reservation:
        return await forwarder.submit(
            reservation, model, Request({"x": np.ones((1, 8), np.float32)}), position
        )


@pytest.mark.parametrize("position", [None, StreamPosition("versions")])
def test_a_result_has_the_version_of_the_file_that_gave_it(gateway, position):
    changes = {"mlp": {"version": "old file", "repository_version": 1}}

    async def test(forwarder):
        service = Service(forwarder)
        # The real file replaces the old one, and answers before the gateway has heard of it.
        changes["mlp"] = {"repository_version": 2}
        outcome = await infer(forwarder, "mlp", position)
        assert await service.version_used("mlp", "", outcome) == "2"
        with pytest.raises(InferenceError, match="unknown_model"):
            await service.version_used("mlp", "1", outcome)
        assert await service.version_used("mlp", "1", Outcome({}, version="old file")) == "1"

    with_forwarder(gateway, changes, test)


def test_a_removed_model_leaves_nothing_behind_and_may_return(gateway, monkeypatch):
    changes = {}

    async def test(forwarder):
        async with forwarder.client.subscribe("removed") as subscription:
            assert not (await infer(forwarder, "mlp", StreamPosition("removed"))).error
            changes["mlp"] = None
            await forwarder.models.refresh()
            # A broker that has just restarted looks the same, so it still decides about requests.
            assert (await forwarder.models.find("mlp")).name == "mlp"
            monkeypatch.setattr(model_cache, "_GRACE_S", 0)
            await forwarder.models.refresh()
            forwarder.clean_up()
            assert [result.seq async for result in subscription] == [0]
        with pytest.raises(InferenceError, match="unknown_model"):
            await forwarder.models.find("mlp")
        owners = (forwarder.models, forwarder, forwarder.budget)
        assert not [t for owner in owners for t in vars(owner).values() if isinstance(t, dict) and "mlp" in t]
        changes.clear()
        assert not (await infer(forwarder, (await forwarder.models.find("mlp")).name)).error

    with_forwarder(gateway, changes, test)


def test_a_stream_name_follows_to_the_model_that_replaces_its_own(gateway):
    changes = {}

    async def test(forwarder):
        async with forwarder.client.subscribe("swapped", follow=True) as subscription:
            await infer(forwarder, "mlp", StreamPosition("swapped"))
            changes["mlp"] = None
            await forwarder.models.refresh()
            await asyncio.gather(*(infer(forwarder, "pairs", StreamPosition("swapped")) for _ in range(2)))
            assert [(await anext(subscription)).seq for _ in range(3)] == [0, 0, 1]

    with_forwarder(gateway, changes, test)
