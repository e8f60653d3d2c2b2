"""Small tasks of different streams travel to a worker as one job."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import Cancel, Outcomes, Requests, Run
from inferlane_schemas.wire.common import Failure, TensorSpec
from inferlane_schemas.wire.worker import Answer, Answers, Recall
from tests.support.broker_rig import ROW, BrokerRig, FakeClient, FakeWorker, kill


def crowd(*runs, others=0, **credit):
    """A client for each run of tags, or of tags and terms. All runs arrive in one turn."""
    rig = BrokerRig()
    worker, clients = FakeWorker(rig, **{"rows": 64, "batch": 64} | credit), []
    for _ in range(others):
        FakeWorker(rig, **{"rows": 64, "batch": 64} | credit)
    clients += (FakeClient(rig) for _ in runs)
    for client, run in zip(clients, runs, strict=True):
        tags, terms = run if isinstance(run, tuple) else (run, {})
        message = Requests([Run(0, 0, len(tags), **{"tensors": ROW} | terms)])
        payload = b"".join(tag.to_bytes(8, "little") for tag in tags)
        rig.broker.on_client(client.peer, codec.encode(message, [payload]), rig.now)
    rig.step()
    rig.broker.validate()
    return rig, worker, clients


def jobs_of(worker):
    return [list(memoryview(part).cast("q")) for _, part in worker.held]


def results_of(client):
    mail = (parts for message, parts in client.rig.mail[client.peer] if isinstance(message, Outcomes))
    return [tag for parts in mail for part in parts for tag in memoryview(part).cast("q")]


def test_each_stream_gets_its_own_share_of_one_answer():
    _, worker, clients = crowd([1], [2, 3], [4])
    assert jobs_of(worker) == [[1, 2, 3, 4]]
    worker.answer()
    assert list(map(results_of, clients)) == [[1], [2, 3], [4]]


@pytest.mark.parametrize(
    "other",
    [{"priority": -1}, {"top": 1}, {"ttl_ms": 6000.0}, {"tensors": (TensorSpec("x", "float64", (1,)),)}],
    ids=lambda terms: next(iter(terms)),
)
def test_a_task_with_other_terms_is_a_job_of_its_own(other):
    assert jobs_of(crowd([1], [2], ([3], other))[1]) == [[1, 2], [3]]


def test_close_deadlines_share_the_earliest():
    _, worker, _ = crowd(([1], {"ttl_ms": 50.0}), ([2], {"ttl_ms": 50.5}), ([3], {"ttl_ms": 49.5}))
    assert jobs_of(worker) == [[1, 2], [3]] and worker.held[0][0].ttl_ms == 50


def test_a_neighbour_s_earlier_deadline_ends_only_the_neighbour():
    rig, worker, clients = crowd(([1], {"ttl_ms": 0.02}), ([2], {"ttl_ms": 1.0}))
    job = worker.held[0][0]
    worker.say(Answers([Answer(job.id, 0, 2, error=Failure("deadline_exceeded", ""))], []))
    assert worker.answer(1) == [2]
    rig.advance_to(1)
    assert [client.endings for client in clients] == [[(0, "deadline_exceeded")], [(0, None)]]


@pytest.mark.parametrize("credit", [{"size": 3000}, {"rows": 2}], ids=["bytes", "rows"])
def test_streams_take_turns_whichever_credit_runs_out(credit):
    rig = BrokerRig()
    worker, flood, other = (
        FakeWorker(rig, **{"rows": 64, "batch": 1} | credit),
        FakeClient(rig),
        FakeClient(rig),
    )
    for tag in range(40):
        flood.send(tag)
    other.send(99)
    assert worker.answer_all().index(99) <= 3


def test_a_job_stays_within_a_batch_the_credit_and_a_brief_time():
    runs = [[tag] for tag in range(6)]
    assert jobs_of(crowd(*runs, batch=4)[1]) == [[0, 1, 2, 3], [4, 5]]
    assert jobs_of(crowd(*runs, rows=3)[1]) == [[0, 1, 2]]
    assert jobs_of(crowd(*runs, batch_s=1.0)[1]) == runs


@pytest.mark.parametrize(("batch_s", "own"), [(0.064, [0, 1, 2]), (0.001, [0, 1, 2, 3, 4, 5])])
def test_a_job_leaves_other_workers_their_share_unless_it_is_brief(batch_s, own):
    assert jobs_of(crowd(*([tag] for tag in range(6)), others=1, batch_s=batch_s)[1]) == [own]


def test_priority_counts_among_tasks_that_arrive_together():
    assert jobs_of(crowd([1], [2], ([3], {"priority": 1}), rows=1)[1]) == [[3]]


def test_one_cancellation_recalls_nothing_and_spoils_no_share():
    _, worker, clients = crowd([1], [2], [3])
    clients[1].say(Cancel(0, 0))
    assert not worker.heard(Recall)
    worker.answer()
    assert list(map(results_of, clients)) == [[1], [], [3]] and clients[1].endings == [(0, "dropped")]


def test_a_request_that_kills_workers_ends_alone():
    rig, worker, clients = crowd([1], [666], [3])
    while not all(client.endings for client in clients):
        if 666 in worker.tags:
            kill(worker)
            worker = FakeWorker(rig)
        else:
            worker.answer()
    assert [client.endings for client in clients] == [[(0, None)], [(0, "worker_lost")], [(0, None)]]


@given(st.lists(st.integers(1, 4), min_size=2, max_size=6), st.data())
def test_a_job_may_be_answered_in_any_stretches_and_any_order(counts, data):
    tags = iter(range(total := sum(counts)))
    runs = [[next(tags) for _ in range(count)] for count in counts]
    rig, worker, clients = crowd(*runs)
    [(job, part)] = worker.held
    edges, failed = sorted({0, total, *data.draw(st.sets(st.integers(0, total)))}), set()
    for first, end in data.draw(st.permutations(list(pairwise(edges)))):
        if data.draw(st.booleans()):
            worker.say(Answers([Answer(job.id, first, end - first, ROW)], []), [part[8 * first : 8 * end]])
        else:
            worker.say(Answers([Answer(job.id, first, end - first, error=Failure("model_failed", ""))], []))
            failed.update(range(first, end))
        rig.broker.validate()
    for client, run in zip(clients, runs, strict=True):
        assert client.endings == [(seq, "model_failed" if t in failed else None) for seq, t in enumerate(run)]
        assert results_of(client) == [tag for tag in run if tag not in failed]


@pytest.mark.parametrize(("first", "count"), [(0, 3), (1, 1), (2, 2), (0, 0), (9, 1)])
def test_an_answer_for_requests_that_are_not_held_drops_the_worker(first, count):
    rig, worker, clients = crowd([1], [2], [3])
    job_id = worker.held[0][0].id
    for stretch in ((1, 1), (first, count)):
        worker.say(Answers([Answer(job_id, *stretch)], []))
    assert rig.broker.malformed == 1 and FakeWorker(rig).answer_all() == [1, 3]
    assert [client.endings for client in clients] == [[(0, None)]] * 3
