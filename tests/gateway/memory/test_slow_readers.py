"""Callers that stop reading, against a gateway with a budget of 64 MiB. Most results have 2 MiB."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from inferlane import AsyncClient
from inferlane_gateway.forwarding.forwarder import Forwarder
from inferlane_gateway.forwarding.streams import Request
from inferlane_gateway.memory.budget import CallerUsage
from inferlane_schemas.config.tables import GatewayConfig
from tests.support import gateway_callers
from tests.support.gateway import EVERYTHING, OIP, Valve, peak_mb, serve_with_gateway, spooled_mb
from tests.support.gateway_callers import OIP_CALLERS, grpc_streaming, http_connections, http_pipelined
from tests.support.graphs import parse, save
from tests.support.models import configure
from tests.support.service import frozen, serve, until

BUDGET_MB = 64
WIDTH = 1 << 19
# Random values do not compress, so that the kernel's buffers hold few responses in any coding.
NOISE = np.random.default_rng(0).random((1, WIDTH), np.float32)
# Results that the budget and the kernel's buffers could hold between them.
HELD = BUDGET_MB // 2
# More than that, and more than the budget alone holds.
MANY = HELD + 8
QUIET_S = 0.3
FREE = "(float[N,1] x, int64[2] shape) => (float[A,B] y) { y = Expand(x, shape) }"
STEPS = "def total(x):\n    return {'y': x.sum(0)}\n"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    (folder / "steps.py").write_text(STEPS)
    wide = f"(float[N,1] x) => (float[N,{WIDTH}] y) {{ y = Add(x, w) }}"
    boxes = "(float[1,1,1,1] x) => (float[1,1,20000,6] y) { y = Mul(x, w) }"
    models = {
        "wide": parse(wide, w=NOISE),
        "text": parse(wide.replace(str(WIDTH), "16384"), w=NOISE[:, :16384]),
        "boxes": parse(boxes, w=np.ones((20000, 6), np.float32)),
        "echo": parse("(float[N,M] x) => (float[N,M] y) { y = Identity(x) }"),
        **{name: parse(FREE) for name in ("unseen", "huge")},
    }
    node = {"function": "steps:total", "inputs": {"x": "x"}, "outputs": ["y"]}
    pairs = {
        "inputs": ["x"],
        "outputs": {"y": "add.y"},
        "nodes": {"add": node},
        "windows": {"x": {"size": 2}},
    }
    settings = {"max_pending_mb": BUDGET_MB, "imagezmq_model": "text"}
    config = configure(folder, models, gateway=settings, pipelines={"pairs": pairs})
    with serve_with_gateway(config, *EVERYTHING) as service, service.client() as client:
        # Polling with one client is much cheaper than connecting each time.
        service.status = client.status
        yield service


def numbered(count, shape=(1, 1)):
    return [{"x": np.full(shape, number, np.float32)} for number in range(count)]


def expanded(count, width):
    return [feed | {"shape": np.array([1, width])} for feed in numbered(count)]


def finished(service, model):
    return service.model(model)["outcomes"].get("ok", 0)


def finished_when_quiet(service, model, before):
    """How many more requests ran before the gateway stopped sending."""
    count, changed = until(lambda: finished(service, model) - before), time.monotonic()
    while True:
        time.sleep(QUIET_S / 10)
        asked = time.monotonic()
        if (last := count) != (count := finished(service, model) - before):
            changed = time.monotonic()
        elif asked - changed >= QUIET_S and not service.status()["pending"]:
            return last


@contextmanager
def workers_frozen(service):
    with ExitStack() as stack:
        for pid in service.worker_pids():
            stack.enter_context(frozen(pid))
        yield


def assert_outputs(outputs, feeds, expected):
    for output, feed in zip(outputs, feeds, strict=True):
        assert isinstance(output, np.ndarray), output
        assert np.array_equal(output, expected(**feed))


def ask(service, model, feed, **options):
    with http_pipelined(service, model, [feed], **options) as read:
        return next(read())


def wide(x):
    return x + NOISE


def expand(x, shape):
    return np.broadcast_to(x, shape)


@pytest.mark.parametrize("caller", ["http pipelined", "grpc unary", "grpc streaming", "grpc sequence"])
def test_requests_wait_for_a_stopped_reader_and_then_all_arrive(service, caller):
    feeds, before = numbered(MANY), finished(service, "wide")
    with OIP_CALLERS[caller](service, "wide", feeds) as read:
        assert finished_when_quiet(service, "wide", before) < HELD
        assert_outputs(read(), feeds, wide)
    assert finished(service, "wide") - before == len(feeds)


@pytest.mark.parametrize("caller", ["binary", "json", "gzip", "json deflate", "sequence"])
def test_responses_that_moved_to_the_spool_arrive_whole(service, caller):
    # The kernel takes up to 4 MiB for each connection, so each response must be larger than that.
    # As JSON it is several times larger, so no fourth is needed in case one compresses too well.
    feeds, before = numbered(3 if "json" in caller else 4, (3, 1)), finished(service, "wide")
    with OIP_CALLERS[f"http {caller}"](service, "wide", feeds) as read:
        until(lambda: finished(service, "wide") - before == len(feeds) and spooled_mb(service) >= 12)
        assert_outputs(read(), feeds, wide)
    until(lambda: not spooled_mb(service))


def test_a_sequence_that_waits_keeps_its_order(service):
    feeds = numbered(20)
    with service.client() as client:
        subscription = client.subscribe("kept", lossless=True, timeout_s=30)
        with grpc_streaming(service, "wide", feeds, "kept") as read:
            for output, feed, result in zip(read(), feeds, subscription, strict=False):
                assert_outputs([output, result.outputs["y"]], [feed, feed], wide)
            assert result.seq == 19


def test_an_imagezmq_sender_that_stops_reading_loses_no_reply(service):
    feeds, before = numbered(180), finished(service, "text")
    with gateway_callers.imagezmq_dealer(service, "text", feeds) as read:
        assert finished_when_quiet(service, "text", before) < 150
        assert_outputs(read(), feeds, lambda x: x + NOISE[:, :16384])


def test_a_frigate_detector_that_stops_reading_loses_no_reply(service):
    feeds = numbered(100, (1, 1, 1, 1))
    with gateway_callers.frigate_dealer(service, "boxes", feeds) as read:
        finished_when_quiet(service, "boxes", 0)
        assert_outputs(read(), feeds, lambda x: np.broadcast_to(x[0, 0], (20, 6)))


@pytest.mark.parametrize("caller", ["http pipelined", "grpc unary", "grpc streaming"])
def test_one_stopped_connection_holds_up_nobody(service, caller):
    before, [feed] = finished(service, "wide"), numbered(1)
    with OIP_CALLERS[caller](service, "wide", numbered(200)):
        finished_when_quiet(service, "wide", before)
        assert_outputs([ask(service, "wide", feed)], [feed], wide)


def test_a_stopped_stream_does_not_hold_up_another_on_its_connection(service):
    before, feeds = finished(service, "wide"), numbered(20)
    with gateway_callers.grpc_stub(service.at["grpc"]) as stub:
        stopped = stub.ModelStreamInfer(gateway_callers.grpc_request("wide", feed) for feed in numbered(200))
        finished_when_quiet(service, "wide", before)
        responses = stub.ModelStreamInfer((gateway_callers.grpc_request("wide", feed) for feed in feeds), 30)
        assert_outputs(map(gateway_callers.grpc_output, responses), feeds, wide)
        stopped.cancel()


def test_a_waiting_request_has_its_deadline_and_other_models_go_on(service):
    [feed], before = numbered(1, (3, 1)), finished(service, "wide")
    with (
        closing(Valve(service.at["grpc"])) as valve,
        gateway_callers.grpc_stub(valve.address) as stub,
        service.client() as client,
    ):
        valve.open.clear()
        unread = [stub.ModelInfer.future(gateway_callers.grpc_request("wide", feed), 60) for _ in range(4)]
        ran = finished_when_quiet(service, "wide", before)
        subscription, late = client.subscribe("late", timeout_s=30), []
        for sequence_id in (None, "late"):
            request = gateway_callers.grpc_request("wide", feed, sequence_id)
            request.parameters["timeout"].int64_param = 100_000
            late.append(stub.ModelInfer.future(request, 60))
        echoed = finished(service, "echo")
        echo = stub.ModelInfer.future(gateway_callers.grpc_request("echo", {"x": NOISE[:, :4096]}), 60)
        until(lambda: finished(service, "echo") > echoed)
        time.sleep(0.2)
        assert finished(service, "wide") - before == ran < len(unread)
        valve.open.set()
        for call in late:
            assert call.details().startswith("deadline_exceeded") and "no room" in call.details()
        assert next(subscription).error.code == "upstream"
        assert np.array_equal(gateway_callers.grpc_output(echo.result()), NOISE[:, :4096])
        assert_outputs((gateway_callers.grpc_output(call.result()) for call in unread), [feed] * 4, wide)


def test_few_requests_go_while_the_size_is_unknown(service):
    feeds = expanded(HELD // 2, 3 * WIDTH)
    with grpc_streaming(service, "unseen", feeds) as read:
        assert finished_when_quiet(service, "unseen", 0) <= HELD // 3
        assert_outputs(read(), feeds, expand)


def test_results_that_jump_stay_within_the_limit_and_hold_up_nobody(tmp_path):
    """Every request is at the broker before the first large result exists, and no caller reads."""
    config = configure(tmp_path, {"jump": parse(FREE)}, gateway={"max_pending_mb": BUDGET_MB})
    feeds = expanded(12, 3 * WIDTH)
    with serve_with_gateway(config, *OIP) as service, ExitStack() as stack:
        assert_outputs([ask(service, "jump", expanded(1, 1)[0])], expanded(1, 1), expand)
        before = peak_mb(service)
        with workers_frozen(service):
            readers = [
                stack.enter_context(http_connections(service, "jump", feeds)),
                stack.enter_context(grpc_streaming(service, "jump", feeds)),
                *(
                    stack.enter_context(grpc_streaming(service, "jump", [feed], str(n)))
                    for n, feed in enumerate(feeds)
                ),
            ]
            until(lambda: service.status()["pending"] == 3 * len(feeds))
        until(lambda: finished(service, "jump") == 1 + 3 * len(feeds))
        for caller in (http_pipelined, grpc_streaming):
            with caller(service, "jump", expanded(1, WIDTH)) as read:
                assert_outputs(read(), expanded(1, WIDTH), expand)
        with ThreadPoolExecutor(len(readers)) as pool:
            expected = [feeds, feeds, *([feed] for feed in feeds)]
            list(pool.map(lambda read, sent: assert_outputs(read(), sent, expand), readers, expected))
        # The results come to 216 MiB.
        assert peak_mb(service) - before < 2 * BUDGET_MB


def test_results_larger_than_the_budget_arrive_and_hold_up_nobody(service):
    feeds, [small] = expanded(2, (BUDGET_MB + 1) << 18), numbered(1)
    with http_connections(service, "huge", feeds) as read:
        until(lambda: spooled_mb(service) > 2 * BUDGET_MB)
        assert_outputs([ask(service, "wide", small)], [small], wide)
        assert_outputs(read(), feeds, expand)


def test_requests_that_fill_the_budget_all_run(service):
    feeds = numbered(20, (3, WIDTH))
    with ExitStack() as stack:
        with workers_frozen(service):
            read = stack.enter_context(http_connections(service, "echo", feeds))
        outputs = list(read())
    refused = [isinstance(output, str) and output.startswith("overloaded") for output in outputs]
    assert 0 < sum(refused) < 16
    for output, feed, was_refused in zip(outputs, feeds, refused, strict=True):
        assert was_refused or np.array_equal(output, feed["x"])


@pytest.mark.parametrize("caller", ["http pipelined", "grpc streaming"])
def test_a_connection_with_large_requests_is_slowed_and_not_refused(service, caller):
    feeds, before = numbered(MANY, (1, WIDTH)), finished(service, "echo")
    with OIP_CALLERS[caller](service, "echo", feeds) as read:
        assert finished_when_quiet(service, "echo", before) < HELD
        assert_outputs(read(), feeds, lambda x: x)


def test_many_open_windows_do_not_wait_for_each_other(service):
    """Each keeps its newest request at the broker until the next one comes."""
    with ExitStack() as stack:
        stub = stack.enter_context(gateway_callers.grpc_stub(service.at["grpc"]))
        streams = [
            stub.ModelStreamInfer(
                iter([gateway_callers.grpc_request("pairs", f, f"w{n}") for f in numbered(5)]), 30
            )
            for n in range(40)
        ]
        for stream in streams:
            stack.callback(stream.cancel)
        for stream in streams:
            outputs = [gateway_callers.grpc_output(next(stream)) for _ in range(4)]
            assert [None if y is None else y.item() for y in outputs] == [None, 1, None, 5]


def test_what_has_been_read_is_let_go(tmp_path):
    """Idle sequences and connections keep no result, and pipelined requests stay with their callers."""
    model = parse(
        f"(float[N,M] x) => (float[N,{WIDTH}] y) {{ m = ReduceMax(x, a) y = Add(m, w) }}", a=[1], w=NOISE
    )
    config = configure(tmp_path, {"wide": model}, gateway={"max_pending_mb": 32})
    with serve_with_gateway(config, *EVERYTHING) as service, ExitStack() as stack:
        before = peak_mb(service)
        for number, feed in enumerate(numbered(80)):
            read = stack.enter_context(http_pipelined(service, "wide", [feed], sequence_id=number + 1))
            assert_outputs(read(), [feed], wide)
        feeds = numbered(1, (3, 1)) + numbered(30, (1, 50_000))
        for _ in range(20):
            stack.enter_context(http_pipelined(service, "wide", feeds))
        finished_when_quiet(service, "wide", 80)
        assert peak_mb(service) - before < 64


def test_waiting_requests_end_together_when_the_service_is_gone(tmp_path, monkeypatch):
    model = save(parse(FREE), tmp_path)

    async def run(endpoint, stop_service):
        client = AsyncClient(endpoint, unavailable_after_s=0.2)
        forwarder = Forwarder(client, GatewayConfig())
        await forwarder.models.find("model")
        stop_service()
        monkeypatch.setattr("inferlane_gateway.forwarding.forwarder._REFRESH_S", 0.01)
        monkeypatch.setattr("inferlane_gateway.forwarding.model_cache._STATUS_TIMEOUT_S", 0.1)
        watcher = asyncio.create_task(forwarder.watch())
        while forwarder.models.is_served("model"):
            await asyncio.sleep(0.05)
        caller = CallerUsage()
        reservations = [forwarder.budget.admit(0, caller) for _ in range(100)]
        outcomes = await asyncio.gather(
            *(
                forwarder.submit(reservation, "model", Request(expanded(1, 1)[0]))
                for reservation in reservations
            )
        )
        watcher.cancel()
        await client.close(0)
        return outcomes

    with serve(model) as service:
        outcomes = asyncio.run(run(service.endpoint, service.stop))
    assert {outcome.error.code for outcome in outcomes} == {"unavailable"}
    assert sum(outcome.was_sent for outcome in outcomes) < 10
