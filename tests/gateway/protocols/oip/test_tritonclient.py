"""The real tritonclient, over both transports."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException

from tests.support.gateway_callers import grpc_request, grpc_stub
from tests.support.gateway_triton import MODULES, Triton, inputs
from tests.support.graphs import assert_same, normal
from tests.support.service import until

MIXED = {
    "text": np.array(["grüße".encode(), b'a,"[b]\\', b""], object),
    "small": np.uint8([0, 7, 255]),
    "half": np.float16([0.5, -2, 1024]),
    "flag": np.array([True, False, True]),
}


@pytest.fixture(params=MODULES)
def triton(request, gateway):
    with closing(Triton(request.param, gateway.at)) as triton:
        yield triton


def test_health_and_descriptions(triton):
    client, as_json = triton.client, triton.as_json
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("mlp") and client.is_model_ready("mlp", "1")
    assert not client.is_model_ready("nothing") and not client.is_model_ready("mlp", "2")
    assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
    [x] = client.get_model_metadata("mlp", **as_json)["inputs"]
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 8])
    config, index = client.get_model_config("mlp", **as_json), client.get_model_repository_index(**as_json)
    if as_json:
        config, index = config["config"], index["models"]
    assert config["max_batch_size"] > 1
    assert [(t["name"], t["data_type"], int(*t["dims"])) for t in config["input"] + config["output"]] == [
        ("x", "TYPE_FP32", 8),
        ("y", "TYPE_FP32", 3),
    ]
    assert {"name": "mlp", "version": "1", "state": "READY"} in index


@pytest.mark.parametrize("rows", [0, 1, 40_000])
def test_results_are_the_models(triton, mlp, rows):
    x = normal(rows, 8)
    result = triton.infer("mlp", {"x": x}, request_id="r1", model_version="1", priority=1, timeout=30_000_000)
    assert result.get_response(**triton.as_json)["id"] == "r1"
    assert_same(result.as_numpy("y").astype(np.float32), mlp(x))


def test_strings_and_small_types(triton):
    result = triton.infer("mixed", MIXED)
    assert result.as_numpy("same").tolist() == MIXED["text"].tolist()
    assert_same(result.as_numpy("small2"), MIXED["small"])
    assert_same(result.as_numpy("half2"), MIXED["half"])
    assert_same(result.as_numpy("opposite"), ~MIXED["flag"])


def test_only_chosen_outputs_come_back(triton):
    chosen = [triton.module.InferRequestedOutput(name) for name in ("opposite", "same")]
    response = triton.infer("mixed", MIXED, outputs=chosen).get_response(**triton.as_json)
    assert [output["name"] for output in response["outputs"]] == ["opposite", "same"]
    with pytest.raises(InferenceServerException, match='did you mean "same"'):
        triton.infer("mixed", MIXED, outputs=[triton.module.InferRequestedOutput("sane")])


def test_json_and_binary_tensors_mix(gateway):
    http = tritonclient.http
    tensors = inputs(http, **MIXED)
    for tensor in (tensors[0], tensors[1], tensors[3]):
        tensor.set_data_from_numpy(MIXED[tensor.name()], binary_data=False)
    outputs = [http.InferRequestedOutput("same", binary_data=False), http.InferRequestedOutput("opposite")]
    with http.InferenceServerClient(gateway.at["http"]) as client:
        result = client.infer("mixed", tensors, outputs=outputs)
    assert result.get_output("same")["data"] == [text.decode() for text in MIXED["text"]]
    assert_same(result.as_numpy("opposite"), ~MIXED["flag"])


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(triton, mlp, coding):
    options = {"compression_algorithm": coding}
    if triton.transport == "http":
        options = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    x = np.tile(normal(4, 8), (20_000, 1))
    assert_same(triton.infer("mlp", {"x": x}, **options).as_numpy("y"), mlp(x))


@pytest.mark.parametrize(
    ("model", "x", "options", "statuses", "text"),
    [
        ("mlq", normal(1, 8), {}, ("404", "StatusCode.NOT_FOUND"), 'did you mean "mlp"'),
        ("mlp", normal(1, 7), {}, ("400", "StatusCode.INVALID_ARGUMENT"), "invalid_input"),
        ("mlp", normal(1, 8), {"timeout": 1}, ("504", "StatusCode.DEADLINE_EXCEEDED"), "deadline_exceeded"),
        ("mlp", normal(140_000, 8), {}, ("413", "StatusCode.RESOURCE_EXHAUSTED"), "4194304"),
    ],
)
def test_errors_have_their_statuses(triton, model, x, options, statuses, text):
    with pytest.raises(InferenceServerException, match=text) as caught:
        triton.infer(model, {"x": x}, **options)
    assert caught.value.status() in statuses


@pytest.mark.parametrize("transport", MODULES)
def test_a_batch_is_shared_with_a_native_client(gateway, mlp, transport):
    def foreign():
        with closing(Triton(transport, gateway.at)) as triton:
            return triton.infer("pairs", {"x": normal(1, 8, seed=1)}).as_numpy("y")

    def counts():
        [model] = (model for model in gateway.status()["models"] if model["name"] == "pairs")
        return np.array([model["batches"], model["batch_rows"]])

    before = counts()
    with gateway.client() as client, ThreadPoolExecutor() as pool:
        theirs = pool.submit(foreign)
        assert_same(client.infer("pairs", normal(1, 8))["y"], mlp(normal(1, 8)))
        assert_same(theirs.result(), mlp(normal(1, 8, seed=1)))
    assert (counts() - before).tolist() == [1, 2]


@pytest.mark.parametrize("name", [41, "door"])
def test_a_sequence_is_a_stream(triton, gateway, mlp, name):
    name += type(name)(triton.transport == "http")
    xs = [normal(1, 8, seed=seed) for seed in range(4)]
    with gateway.client() as client:
        subscription = client.subscribe(str(name), timeout_s=30)
        for i, x in enumerate(xs):
            result = triton.infer(
                "mlp", {"x": x}, sequence_id=name, sequence_start=i == 0, sequence_end=i == 3
            )
            assert_same(result.as_numpy("y"), mlp(x))
        seen = list(subscription)
    assert [result.seq for result in seen] == [0, 1, 2, 3]
    assert_same(np.concatenate([result.outputs["y"] for result in seen]), mlp(np.concatenate(xs)))


def test_a_sequence_id_serves_again_and_for_another_model(triton, mlp):
    for _ in range(3):
        triton.infer("mlp", {"x": normal(1, 8)}, sequence_id=9, sequence_start=True)
        assert triton.infer("mixed", MIXED, sequence_id=9, sequence_end=True).as_numpy("small2")[2] == 255
        result = triton.infer("mlp", {"x": normal(2, 8)}, sequence_id=9, sequence_end=True)
        assert_same(result.as_numpy("y"), mlp(normal(2, 8)))


@pytest.mark.parametrize("sequence_id", [0, 77])
def test_streaming_responds_in_order_and_outlives_an_error(gateway, mlp, sequence_id):
    responses = queue.Queue()
    xs = [normal(1, 7 if seed == 5 else 8, seed=seed) for seed in range(200)]
    with tritonclient.grpc.InferenceServerClient(gateway.at["grpc"]) as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        for i, x in enumerate(xs):
            tensors = inputs(tritonclient.grpc, x=x)
            client.async_stream_infer("mlp", tensors, request_id=str(i), sequence_id=sequence_id)
        for i, x in enumerate(xs):
            result, error = responses.get(timeout=30)
            if i == 5:
                assert "invalid_input" in str(error)
            else:
                assert result.get_response().id == str(i)
                assert_same(result.as_numpy("y"), mlp(x))


@pytest.mark.parametrize("transport", MODULES)
def test_asyncio_clients(gateway, mlp, transport):
    module = MODULES[transport].aio
    xs = [normal(1 + seed % 3, 8, seed=seed) for seed in range(100)]

    async def run():
        async with module.InferenceServerClient(gateway.at[transport]) as client:
            return await asyncio.gather(*(client.infer("mlp", inputs(module, x=x)) for x in xs))

    for x, result in zip(xs, asyncio.run(run()), strict=True):
        assert_same(result.as_numpy("y"), mlp(x))


def test_a_stream_that_is_cancelled_frees_its_work(gateway):
    with tritonclient.grpc.InferenceServerClient(gateway.at["grpc"]) as client:
        client.start_stream(lambda result, error: None)
        client.async_stream_infer("pairs", inputs(tritonclient.grpc, x=normal(1, 8)))
        until(lambda: gateway.status()["pending"] == 1)
        client.stop_stream(cancel_requests=True)
    until(lambda: gateway.status()["pending"] == 0)


def test_every_streamed_response_is_marked_final(gateway):
    responses, feed = queue.SimpleQueue(), inputs(tritonclient.grpc, x=normal(1, 8))
    with tritonclient.grpc.InferenceServerClient(gateway.at["grpc"]) as client:
        client.start_stream(lambda result, error: responses.put(error or result.get_response()))
        client.async_stream_infer("mlp", feed, enable_empty_final_response=True)
        assert responses.get(timeout=30).parameters["triton_final_response"].bool_param
    with grpc_stub(gateway.at["grpc"]) as stub:
        [failed] = stub.ModelStreamInfer(iter([grpc_request("nothing", {"x": normal(1, 8)})]), 30)
    assert failed.error_message and failed.infer_response.parameters["triton_final_response"].bool_param
