"""What the metrics say of a broker on a fake clock, where every figure is known exactly."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import count
from threading import Semaphore
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from inferlane_broker.metrics import scrape as scraping
from inferlane_broker.metrics.export import BrokerCollector, MetricsSnapshot
from inferlane_schemas.wire.client import Allow, Close, Requests, Run, Subscribe
from inferlane_schemas.wire.common import Failure, Goodbye, Heartbeat
from inferlane_schemas.wire.worker import Answers, BatchReport
from inferlane_transport.health import serve_probes
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, metric_families, offer, registration


def text_of(metrics):
    return generate_latest(SimpleNamespace(collect=lambda: metrics)).decode()


def collector(rig):
    return BrokerCollector(rig.broker, lambda: rig.now)


def render(rig):
    return text_of(scraping.metrics_of(metric_families(rig)))


def series(rig, name):
    """Each value by its labels' values, which are in the order of the labels' names."""
    samples = [s for family in text_string_to_metric_families(render(rig)) for s in family.samples]
    keys = [(s.name, *sorted(s.labels.items())) for s in samples]
    assert len(keys) == len(set(keys))
    return {
        tuple(value for _, value in sorted(s.labels.items())): s.value
        for s in samples
        if s.name == f"inferlane_{name}"
    }


def value(rig, name):
    (only,) = series(rig, name).values()
    return pytest.approx(only)


def consumer(rig, name, **terms):
    client = FakeClient(rig, model=None)
    client.say(Subscribe(0, name, **terms))
    return client


def test_queue_age_is_that_of_the_oldest_request_wherever_it_ranks(rig):
    client = FakeClient(rig)
    client.send(1, 2, priority=-1)
    rig.advance_to(3)
    client.send(3, priority=1)
    assert value(rig, "queue_oldest_age_seconds") == 3
    assert value(rig, "queue_requests") == 3
    assert series(rig, "queue_bytes")["m",] >= 24

    rig.advance_to(4)
    FakeWorker(rig)
    assert value(rig, "queue_oldest_age_seconds") == 0 and value(rig, "queue_bytes") == 0
    assert value(rig, "queue_wait_seconds_count") == 3
    assert value(rig, "queue_wait_seconds_sum") == 4 + 4 + 1


def test_requests_of_a_lost_worker_age_while_there_is_no_other(rig):
    worker = FakeWorker(rig)
    FakeClient(rig).send(1, 2)
    assert value(rig, "model_ready") == 1
    worker.vanish()
    rig.advance_to(5)
    assert value(rig, "queue_oldest_age_seconds") == 5
    assert value(rig, "redeliveries_total") == 2
    assert value(rig, "worker_restarts_total") == 1
    assert value(rig, "model_ready") == 0


def test_each_stream_counts_what_waits_for_a_worker(rig):
    FakeClient(rig, name="door").send(1, 2)
    assert value(rig, "stream_queue_requests") == 2
    FakeWorker(rig)
    assert value(rig, "stream_queue_requests") == 0


def test_a_worker_that_says_goodbye_is_no_restart(rig):
    worker = FakeWorker(rig)
    worker.say(Goodbye())
    worker.vanish()
    rig.advance_to(5)
    assert not rig.broker.dispatcher.workers and value(rig, "worker_restarts_total") == 0


def test_a_stream_lags_by_its_oldest_unpublished_request(rig):
    worker, client = FakeWorker(rig), FakeClient(rig, name="door")
    client.send(1)
    rig.advance_to(1)
    client.send(2, 3)
    rig.advance_to(3)
    client.send(4)
    worker.answer(1)
    rig.advance_to(4)
    assert value(rig, "reorder_requests") == 2
    assert (value(rig, "stream_lag_seconds"), value(rig, "stream_idle_seconds")) == (4, 1)

    worker.answer()
    assert (value(rig, "reorder_requests"), value(rig, "stream_lag_seconds")) == (0, 1)
    worker.answer()
    client.send(5, error=Failure("upstream", "no frame"))
    assert value(rig, "stream_lag_seconds") == 0
    assert series(rig, "stream_requests_total") == {("m", "ok", "door"): 4, ("m", "upstream", "door"): 1}


@pytest.mark.parametrize("farewell", [Requests([Run(0, 0, 0, end=True)]), Close(0, moved=True)])
def test_a_stream_is_silent_after_its_producer_dies_but_not_after_it_ends_or_moves(rig, farewell):
    FakeClient(rig, name="done").say(farewell)
    FakeClient(rig, name="dead").vanish()
    consumer(rig, "awaited")
    rig.advance_to(40)
    assert series(rig, "stream_idle_seconds") == {("m", "dead"): 40}
    ended = {("m", "done"): 40} if isinstance(farewell, Requests) else {}
    assert series(rig, "stream_ended_seconds") == ended
    FakeClient(rig, name="done")
    assert not series(rig, "stream_ended_seconds")


@pytest.mark.parametrize(
    ("name", "farewell", "dropped"),
    [("door", Close(0, moved=True), 0), ("", Goodbye(), 0), ("door", Close(0), 2)],
    ids=["moved", "its sender left", "its consumers are told"],
)
def test_an_outcome_that_goes_to_nobody_is_no_error(rig, name, farewell, dropped):
    client = FakeClient(rig, name=name)
    client.send(1, 2)
    client.say(farewell)
    assert sum(series(rig, "requests_total").values()) == dropped
    assert (value(rig, "withdrawn_requests_total"), value(rig, "pending_requests")) == (2 - dropped, 0)


@pytest.mark.parametrize("lossless", [False, True])
def test_consumer_lag_counts_what_the_slowest_has_yet_to_take(lossless):
    rig = BrokerRig()
    worker, client = FakeWorker(rig), FakeClient(rig, name="door")
    slow, fast = consumer(rig, "door", lossless=lossless), consumer(rig, "door")
    fast.say(Allow(0, 100, 1 << 20))
    for _ in range(4):
        client.send(1, 2)
    worker.answer_all()
    assert value(rig, "stream_consumer_lag_results") == 8
    slow.say(Allow(0, 4, 1 << 20))
    assert value(rig, "stream_consumer_lag_results") == 4
    slow.say(Allow(0, 4, 1 << 20))
    assert value(rig, "stream_consumer_lag_results") == 0


def test_consumer_lag_covers_a_replay_and_leaves_out_what_is_lost():
    rig = BrokerRig(replay_results=6)
    worker, client = FakeWorker(rig), FakeClient(rig, name="door")
    for _ in range(2):
        client.send(1, 2)
    worker.answer_all()
    consumer(rig, "door", seq=0)
    assert value(rig, "stream_consumer_lag_results") == 4
    for _ in range(3):
        client.send(1, 2)
    worker.answer_all()
    assert value(rig, "stream_consumer_lag_results") == 6


def test_streams_beyond_the_cap_share_a_label_that_shows_the_worst():
    rig = BrokerRig(max_metric_streams=2)
    clients = []
    for second, name in enumerate("abcde"):
        rig.advance_to(second)
        clients.append(FakeClient(rig, name=name))
        clients[-1].send(1)
    assert series(rig, "stream_lag_seconds") == {("m", "a"): 4, ("m", "b"): 3, ("m", "(other)"): 2}
    assert {key[-1] for key in series(rig, "stream_requests_total")} == {"a", "b"}

    clients[0].say(Requests([Run(0, 1, 0, end=True)]))
    assert {key[-1] for key in series(rig, "stream_requests_total")} == {"b", "c"}


def test_names_stay_text_and_unknown_models_get_no_label(rig):
    names = ['a"} 1\nforged_total{x="', "back\\slash", "门", "(other)"]
    for name in names:
        FakeClient(rig, name=name)
    FakeClient(rig, model="nonsense", name="lost").send(1)
    labels = {("m", name.replace("\n", "\\n")) for name in names}
    assert set(series(rig, "stream_lag_seconds")) == {*labels, ("(unknown)", "lost")}
    assert "nonsense" not in render(rig) and "\nforged" not in render(rig)


def test_a_worker_stalls_only_while_it_holds_work(rig):
    worker, client = FakeWorker(rig), FakeClient(rig)
    worker.say(Heartbeat(memory_bytes=5000))
    rig.advance_to(10)
    assert (value(rig, "worker_stalled_seconds"), value(rig, "worker_memory_bytes")) == (0, 5000)
    client.send(1)
    client.send(2)
    rig.advance_to(13)
    assert value(rig, "worker_stalled_seconds") == 3
    worker.answer()
    rig.advance_to(14)
    assert value(rig, "worker_stalled_seconds") == 1


def test_busy_time_carries_on_under_a_name_and_departed_names_are_bounded(rig):
    def work_and_die(name):
        worker = FakeClient(rig, model=None)
        worker.handle = rig.broker.on_worker
        worker.say(registration(name, [offer()]))
        worker.say(Answers([], [BatchReport("m", 1, 0, "ready", 9.0, 0.25, 0.5)]))
        worker.vanish()
        rig.advance_to(rig.now + 4)

    for name in ("w", "w"):
        work_and_die(name)
    assert series(rig, "worker_busy_seconds_total")["w",] == 1.5
    assert value(rig, "worker_restarts_total") == 2 and not series(rig, "worker_memory_bytes")
    for number in range(200):
        work_and_die(f"pod-{number}")
    assert len(series(rig, "worker_busy_seconds_total")) == 65


def test_a_scrape_gives_way_throughout_and_bears_the_changes_made_meanwhile(rig, monkeypatch):
    """The loop takes a turn after each step of the snapshot, and at each rest while that becomes text."""
    worker, numbers, clients = FakeWorker(rig, rows=2), count(), []

    def turn(_):
        number = next(numbers)
        if number % 10 == 0:
            clients.append(FakeClient(rig, name=f"door {number}"))
            clients[-1].send(1, 2, 3)
            clients[-1].say(Subscribe(1, f"door {number}"))
            if len(clients) > 5:
                clients.pop(0).say(Goodbye())
                worker.answer()

    for _ in range(100):
        turn(0)
    snapshot = MetricsSnapshot()
    for _ in collector(rig).fill(snapshot):
        turn(0)
    at_first, turns = text_of(scraping.metrics_of(snapshot.families)), next(numbers)
    monkeypatch.setattr(scraping, "time", SimpleNamespace(monotonic=count().__next__, sleep=turn))
    assert text_of(scraping.metrics_of(snapshot.families)) == at_first
    lines = [line for line in at_first.splitlines() if not line.startswith("#")]
    assert next(numbers) - turns > len(lines) > 150


def test_openmetrics_has_every_sample_of_the_plain_format(rig):
    FakeClient(rig, name="door").send(1)
    text = openmetrics.generate_latest(
        SimpleNamespace(collect=lambda: scraping.metrics_of(metric_families(rig)))
    )
    samples = [line for line in text.decode().splitlines() if not line.startswith("#")]
    assert samples == [line for line in render(rig).splitlines() if not line.startswith("#")]


def test_the_loop_can_take_a_turn_after_each_stream_and_each_waiting_task(rig, monkeypatch):
    for number in range(300):
        FakeClient(rig, name=f"door {number}").send(1)
    scrapes = scraping.Scrapes(collector(rig), lambda: None)
    monkeypatch.setattr(scraping, "time", SimpleNamespace(monotonic=count().__next__))
    assert sum(iter(scrapes.work, False)) > 3 * 300


@pytest.fixture
def scraped(rig):
    """The loop's end of the scrapes, and a function that starts a scrape and waits until it has asked."""
    asked = Semaphore(0)
    scrapes = scraping.Scrapes(collector(rig), asked.release)

    def start():
        scrape = pool.submit(lambda: scrapes.refresh() and text_of(scrapes.collect()))
        assert asked.acquire(timeout=30)
        return scrape

    with ThreadPoolExecutor() as pool:
        yield scrapes, start


def test_a_scrape_gets_a_snapshot_that_began_after_it_came(rig, scraped, monkeypatch):
    monkeypatch.setattr(scraping, "_SLICE_S", 0)
    monkeypatch.setattr(scraping, "_WAIT_S", 60)
    (scrapes, start), client = scraped, FakeClient(rig)
    client.send(1)
    first = start()
    assert scrapes.wanted and scrapes.work()
    client.send(2)
    second = start()
    while scrapes.work():
        pass
    assert "inferlane_received_requests_total 2.0" in second.result(30)
    assert "inferlane_received_requests_total 0.0" not in first.result(30)


def test_a_scrape_of_a_stuck_loop_fails_and_gives_no_old_values(rig, monkeypatch):
    monkeypatch.setattr(scraping, "_WAIT_S", 0.01)
    scrapes = scraping.Scrapes(collector(rig), lambda: None)
    while scrapes.work():
        pass
    host, port = serve_probes("127.0.0.1:0", "--metrics", bool, bool, scrapes).split(":")
    with closing(HTTPConnection(host, int(port))) as connection:
        connection.request("GET", "/metrics")
        assert connection.getresponse().status == 503


def test_no_scrape_waits_for_a_loop_that_has_stopped(scraped, monkeypatch):
    monkeypatch.setattr(scraping, "_WAIT_S", 60)
    scrapes, start = scraped
    waiting = start()
    scrapes.close()
    began = time.monotonic()
    assert not waiting.result(30) and not scrapes.refresh()
    assert time.monotonic() - began < 30
