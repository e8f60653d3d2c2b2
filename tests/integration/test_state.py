"""State for each stream in real processes, through kills, moves and reloads."""

import os
import signal
from contextlib import ExitStack

import numpy as np
import pytest

from inferlane import Client
from tests.support import plain_speech
from tests.support.graphs import assert_same, bare, normal, parse, save
from tests.support.models import configure, write_config
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import broker, codes, frozen, serve, until, worker

STREAMS = 64
LSTM_TABLES = {"state": {"h": "hn", "c": "cn"}, "context": {"x": 2}}


def lstm(width=5, seed=0):
    text = f"""(float[N,6] x, float[1,N,{width}] h, float[1,N,{width}] c)
        => (float[N,{width}] y, float[1,N,{width}] hn, float[1,N,{width}] cn) {{
        steps = Unsqueeze(x, first)
        all, hn, cn = LSTM<hidden_size = {width}>(steps, w, r, , , h, c)
        y = Squeeze(hn, first) }}"""
    return parse(text, first=[0], w=normal(1, 4 * width, 6, seed=seed), r=normal(1, 4 * width, width))


class PlainLoop:
    def __init__(self, width=5):
        self._state = {name: np.zeros((1, 1, width), np.float32) for name in "hc"}
        self._tail = np.zeros((1, 2), np.float32)

    def answers(self, model, xs):
        run, answers = bare(model), []
        for x in xs:
            outputs = run({"x": np.hstack([self._tail, x]), **self._state})
            self._state, self._tail = {"h": outputs["hn"], "c": outputs["cn"]}, x[:, -2:]
            answers.append(outputs["y"])
        return np.array(answers)


def values(results, name="y"):
    assert codes(results) == ["ok"] * len(results) and all(list(each.outputs) == [name] for each in results)
    return np.array([result.outputs[name] for result in results])


def through_kills(config, model, feeds, sockets):
    """Each stream's results. Twice a worker is killed and twice the broker, all with steps under way."""
    addresses = {"bind": f"{sockets}/clients", "worker_bind": f"{sockets}/workers"}
    fifth, results = len(feeds[0]) // 5, [[] for _ in feeds]
    with ExitStack() as stack:
        hub = stack.enter_context(broker(**addresses))
        for _ in range(2):
            stack.enter_context(worker(hub, config))
        client = stack.enter_context(hub.client(unavailable_after_s=100))
        streams = [client.stream(model) for _ in feeds]
        for phase in range(5):
            until(lambda: len(client.status()["workers"]) == 2, 90)
            pids = [each["pid"] for each in client.status()["workers"]]
            with frozen(pids[0]):
                with frozen(pids[1]):
                    for stream, own in zip(streams, feeds, strict=True):
                        for feed in own[phase * fifth :][:fifth]:
                            stream.send(feed)
                    until(lambda: any(each["held"] for each in client.status()["workers"]))
                # Some streams now go on, while others stand still.
                if phase in (1, 3):
                    os.kill(pids[0], signal.SIGKILL)
                elif phase:
                    hub.stop(signal.SIGKILL)
                    hub = stack.enter_context(broker(**addresses))
            for stream, own in zip(streams, results, strict=True):
                own += (result for _, result in zip(range(fifth), stream.results(60), strict=False))
        assert hub.model(model)["largest_batch"] > 1
    return results


def test_64_streams_equal_a_plain_loop_through_kills_of_workers_and_brokers(tmp_path, sockets):
    feeds = normal(STREAMS, 50, 1, 4)
    results = through_kills(configure(tmp_path, {"lstm": (lstm(), LSTM_TABLES)}), "lstm", feeds, sockets)
    for own, xs in zip(results, feeds, strict=True):
        assert_same(values(own), PlainLoop().answers(lstm(), xs))


@pytest.mark.external
def test_so_do_64_streams_of_speech_on_the_stock_silero_model(sockets):
    call, run = plain_speech.fetch_call(), bare(plain_speech.MODEL)
    voices = [np.roll(call, -7000 * index)[: 200 * plain_speech.CHUNK] for index in range(STREAMS)]
    feeds = np.reshape(voices, (STREAMS, -1, 1, plain_speech.CHUNK))
    results = through_kills(plain_speech.EXAMPLE / "service.toml", "vad", feeds, sockets)
    for own, voice in zip(results, voices, strict=True):
        assert_same(
            values(own, "output").ravel(), plain_speech.probabilities(run, plain_speech.with_context(voice))
        )


def test_a_stream_moves_to_another_broker_with_a_state_larger_than_a_header(tmp_path):
    """Its inputs and its state are large enough for shared memory."""
    config = write_config(
        tmp_path, pipelines={"sum": pipeline({"sum": step("running_sum", "x", state=True, workers=1)})}
    )
    xs = np.arange(6 * 200_000).reshape(6, -1)
    with (
        broker(config) as one,
        broker(config) as two,
        worker(one, config),
        worker(two, config),
        Client([one.endpoint, two.endpoint]) as client,
    ):
        until(lambda: one.status()["ready"] and two.status()["ready"], 90)
        stream, results = client.stream("sum"), []
        for seq, x in enumerate(xs):
            stream.send(x)
            if seq == 3:
                max((one, two), key=lambda each: each.status()["received"]).stop(signal.SIGKILL)
            results.append(next(stream.results(60)))
    assert_same(values(results), xs.cumsum(axis=0))


def test_state_survives_new_weights_and_is_declared_lost_when_its_shape_changes(tmp_path):
    xs, loop = normal(4, 3, 1, 4), PlainLoop()
    config = configure(tmp_path, {"lstm": (lstm(), LSTM_TABLES)})

    def answers(feeds):
        return [(stream.send(x), next(stream.results(60)))[1] for x in feeds]

    def replace_with(model):
        version = client.status()["workers"][0]["versions"]["lstm"]
        save(model, tmp_path, "next").replace(tmp_path / "lstm.onnx")
        until(
            lambda: (
                [each["versions"].get("lstm", version) != version for each in client.status()["workers"]]
                == [True]
            ),
            90,
        )

    with serve(config) as service, service.client() as client, client.stream("lstm") as stream:
        assert_same(values(answers(xs[0])), loop.answers(lstm(), xs[0]))
        assert_same(client.infer("lstm", xs[0, 0])["y"], PlainLoop().answers(lstm(), xs[0])[0])
        replace_with(lstm(seed=1))
        assert_same(values(answers(xs[1])), loop.answers(lstm(seed=1), xs[1]))
        replace_with(lstm(width=7))
        lost, *later = answers(xs[2])
        assert lost.error.code == "state_lost"
        assert_same(values(later), PlainLoop(7).answers(lstm(width=7), xs[2, 1:]))
