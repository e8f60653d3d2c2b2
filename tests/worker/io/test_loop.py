"""The real `WorkerLoop` and its connections, in this process, against a broker that the test plays."""

import threading
import time
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest
import zmq

from inferlane_schemas.arrays.tensors import pack, unpack
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.common import Goodbye, Heartbeat, Limits, Reset, Welcome
from inferlane_schemas.wire.worker import DIALECT, Answers, Call, Job, Jobs, Recall, Register, Reply, Stuck
from inferlane_transport.endpoints import Addresses
from inferlane_worker.assignment import Refusal
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.io import loop
from inferlane_worker.io.connections import Connections
from inferlane_worker.worker import Worker
from tests.support.fake_models import SINGLY, answer_to, doubler, fake_model
from tests.support.worker_rig import function_of, rows

# Only a failing test waits this long.
TIMEOUT_S = 20
SPEC = pack("x", rows(0))[0]


def right(job):
    return answer_to(rows(job)).tolist()


class Exited(BaseException):
    """Stands in for the end of the process."""


class Gate:
    """A model that blocks until it is opened. It is known to be slow, so its executions never stall."""

    def __init__(self, name="slow", cost_s=1000, is_open=False, **config):
        self.entered, self.opened = threading.Event(), threading.Event()
        # The name of each execution's thread.
        self.threads = []
        self.replica = ModelReplica(fake_model(self._run, name, SINGLY, **config))
        self.replica.layout((SPEC,)).batch_class.cost.observe(1, cost_s)
        if is_open:
            self.opened.set()

    def _run(self, feed):
        self.threads.append(threading.current_thread().name)
        self.entered.set()
        self.opened.wait()
        return doubler(feed)


def quick_model():
    return Gate("quick", cost_s=0.001, is_open=True)


class Rig:
    """A ROUTER socket as the broker. The loop's main thread is a thread named "loop"."""

    def __init__(self, endpoint, served):
        self.gates = [each for each in served if isinstance(each, Gate)]
        # All that the worker has sent and the test has yet to expect; and by job, its output or its end.
        self.unread, self.results = [], {}
        # What ended the loop: None, or an exception from any of its threads.
        self.ending = Future()
        self.peer = None
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.bind(endpoint)
        worker = Worker("w", 1, "cpu", 1)
        for each in served:
            worker.serve(each.replica if each in self.gates else each)
        self.connections = Connections(Addresses([endpoint]), None, worker, time.monotonic())
        self.loop = loop.WorkerLoop(self.connections, self._end)
        self._thread = threading.Thread(target=self._run, name="loop", daemon=True)
        self._thread.start()

    def _run(self):
        try:
            with closing(self.connections):
                self.loop.run()
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)

    def _end(self, error):
        if not self.ending.done():
            self.ending.set_result(error)

    def close(self):
        self.loop.stop(at_once=True)
        for gate in self.gates:
            gate.opened.set()
        self._thread.join(TIMEOUT_S)
        self._context.destroy(linger=0)
        assert not self._thread.is_alive()

    def say(self, message, parts=()):
        self._socket.send_multipart([self.peer, *codec.encode(message, parts)])

    def give(self, job, model, sent=0.0, **terms):
        self.say(Jobs([Job(job, model, 1, (SPEC,), **terms)], sent), [pack("x", rows(job))[1]])

    def welcome(self, dialect=DIALECT):
        registration = self.expect(Register)
        self.say(Welcome(20, 1000 * TIMEOUT_S, Limits(), dialect=dialect))
        return registration

    def until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, f"still waiting, with {self.results} and {self.unread[-5:]}"
            if self._socket.poll(5):
                self._receive()

    def _receive(self):
        peer, *parts = self._socket.recv_multipart()
        message, payload = codec.from_worker().decode(parts)
        self.unread.append(message)
        if isinstance(message, Register):
            self.peer = peer
        for answer in message.answers if isinstance(message, Answers) else ():
            assert answer.id not in self.results, "a job was answered twice"
            if answer.tensors:
                self.results[answer.id] = unpack(answer.tensors[0], 1, payload.pop(0))[0].tolist()
            else:
                self.results[answer.id] = "returned" if answer.returned else answer.error.code

    def expect(self, kind):
        """The next message of this kind. Those before it are passed over."""
        self.until(lambda: any(isinstance(message, kind) for message in self.unread))
        while not isinstance(message := self.unread.pop(0), kind):
            pass
        return message

    def result(self, job):
        self.until(lambda: job in self.results)
        return self.results[job]

    def settle(self):
        """Wait until the worker has handled all that was sent, by a job that it must give back."""
        self.give(probe := 1000 + len(self.results), "unknown")
        assert self.result(probe) == "returned"
        del self.results[probe]

    def block(self, job, gate):
        self.give(job, gate.replica.model.name)
        self.until(gate.entered.is_set)


@pytest.fixture
def start(tmp_path_factory, monkeypatch):
    def exit_process(status):
        raise Exited(status)

    monkeypatch.setattr(loop, "os", SimpleNamespace(_exit=exit_process))
    rigs = []

    def start(*served, welcome=True):
        rigs.append(rig := Rig(f"ipc://{tmp_path_factory.mktemp('loop')}/broker", served))
        if welcome:
            rig.welcome()
        return rig

    yield start
    for rig in rigs:
        rig.close()


def test_it_registers_and_answers_a_lone_job_on_its_main_thread(start):
    rig = start(quick := quick_model(), welcome=False)
    registration = rig.welcome()
    assert ([offer.info.name for offer in registration.offers], registration.again) == (["quick"], False)
    rig.give(1, "quick")
    assert rig.result(1) == right(1)
    assert quick.threads == ["loop"]


def test_heartbeats_go_on_while_the_main_thread_is_inside_a_model(start):
    rig = start(slow := Gate())
    rig.block(1, slow)
    rig.settle()
    rig.unread.clear()
    for _ in range(3):
        rig.expect(Heartbeat)
    assert rig.results == {}


def test_jobs_are_taken_in_while_the_main_thread_is_inside_a_model(start):
    rig = start(slow := Gate())
    rig.block(1, slow)
    rig.give(2, "slow")
    rig.give(3, "slow")
    rig.say(Recall([2]))
    assert rig.result(2) == "dropped"
    assert slow.threads == ["loop"]
    slow.opened.set()
    assert [rig.result(1), rig.result(3)] == [right(1), right(3)]


def test_a_deadline_runs_on_while_its_job_waits_unread_behind_an_execution(start, monkeypatch):
    monkeypatch.setattr(loop, "_LOOK_EVERY_S", 1000)
    monkeypatch.setattr(loop.WorkerLoop, "_needs_background", lambda *_: False)
    rig = start(gate := Gate(cost_s=0.001))
    rig.give(1, "slow", time.time())
    rig.until(gate.entered.is_set)
    rig.give(2, "slow", time.time(), ttl_ms=100.0)
    rig.give(3, "slow", time.time(), ttl_ms=1000.0 * TIMEOUT_S)
    time.sleep(0.3)
    gate.opened.set()
    assert [rig.result(job) for job in (1, 2, 3)] == [right(1), "deadline_exceeded", right(3)]


def test_an_answer_does_not_wait_for_the_execution_after_it(start, monkeypatch):
    for name in ("_LOOK_EVERY_S", "_LOOK_ALONE_S", "_ANSWER_EVERY_S"):
        monkeypatch.setattr(loop, name, 1e12)
    gate = Gate(cost_s=0.1)
    passes = iter([doubler])
    gate.replica = ModelReplica(fake_model(lambda feed: next(passes, gate._run)(feed), "slow", SINGLY))
    for _ in range(5):
        gate.replica.layout((SPEC,)).batch_class.cost.observe(1, 0.1)
    rig = start(gate)
    rig.say(
        Jobs([Job(job, "slow", 1, (SPEC,)) for job in (1, 2)]), [pack("x", rows(job))[1] for job in (1, 2)]
    )
    assert rig.result(1) == right(1)


def test_a_lone_model_that_is_usually_brief_is_still_seen_to_stall(start):
    rig = start(gate := Gate(cost_s=0.005))
    rig.block(1, gate)
    rig.give(2, "slow")
    assert rig.result(2) == "returned"


def test_a_quick_model_runs_on_a_side_thread_beside_a_slow_one(start):
    rig = start(slow := Gate(), quick := quick_model())
    rig.block(1, slow)
    for job in (2, 3):
        rig.give(job, "quick")
        assert rig.result(job) == right(job)
    assert (slow.threads, quick.threads) == (["loop"], ["side", "side"])
    slow.opened.set()
    assert rig.result(1) == right(1)


def test_an_execution_past_its_time_limit_gives_up_its_model_and_no_other(start):
    rig = start(slow := Gate(run_timeout_s=0.05), quick_model())
    rig.block(1, slow)
    assert rig.expect(Stuck) == Stuck([1], [1])
    assert [offer.info.name for offer in rig.expect(Register).offers] == ["quick"]
    assert rig.loop.is_stuck
    rig.give(2, "slow")
    rig.give(3, "quick")
    assert [rig.result(2), rig.result(3)] == ["returned", right(3)]

    slow.opened.set()
    rig.give(4, "quick")
    assert rig.result(4) == right(4)
    assert 1 not in rig.results


def test_a_worker_whose_only_model_hangs_says_goodbye_and_ends_its_process(start):
    rig = start(slow := Gate(run_timeout_s=0.05))
    rig.block(1, slow)
    rig.until(lambda: Stuck([1], [1]) in rig.unread and Goodbye() in rig.unread)
    rig.say(Goodbye())
    ending = rig.ending.result(TIMEOUT_S)
    assert (type(ending), ending.args) == (Exited, (loop.EXIT_STUCK,))


def test_a_stop_finishes_all_work_that_comes_before_the_brokers_goodbye(start):
    rig = start(slow := Gate())
    rig.block(1, slow)
    rig.give(2, "slow")
    rig.loop.stop()
    rig.expect(Goodbye)
    slow.opened.set()
    assert [rig.result(1), rig.result(2)] == [right(1), right(2)]
    rig.settle()
    rig.give(3, "slow")
    rig.say(Goodbye())
    assert rig.result(3) == right(3)
    assert rig.ending.result(TIMEOUT_S) is None


def test_a_stop_at_once_finishes_only_the_execution_under_way(start):
    rig = start(slow := Gate())
    rig.block(1, slow)
    rig.give(2, "slow")
    rig.settle()
    rig.loop.stop(at_once=True)
    rig.until(lambda: not rig.connections.serving)
    assert not rig.ending.done()
    slow.opened.set()
    assert rig.ending.result(TIMEOUT_S) is None
    assert len(slow.threads) == 1


def test_after_a_reset_it_dials_again_and_has_forgotten_the_old_jobs(start):
    rig = start(slow := Gate())
    rig.block(1, slow)
    rig.give(2, "slow")
    old_peer = rig.peer
    rig.say(Reset())
    assert not rig.welcome().again
    assert rig.peer != old_peer
    slow.opened.set()
    rig.give(3, "slow")
    rig.result(3)
    assert rig.results == {3: right(3)}
    assert len(slow.threads) == 2


def test_a_broker_of_another_dialect_ends_the_loop(start):
    rig = start(quick_model(), welcome=False)
    rig.welcome(DIALECT + 1)
    ending = rig.ending.result(TIMEOUT_S)
    assert isinstance(ending, Refusal)
    assert "another release" in str(ending)


@pytest.fixture
def calling(start):
    """A rig whose function "f" is waiting for the reply to its call."""
    function = function_of("ask", calls=["m"], options={"whom": "m"})
    rig = start(function)
    function.call_through(rig.loop.call)
    rig.give(1, "f")
    rig.call = rig.expect(Call)
    return rig


def test_a_function_gets_the_reply_to_its_call(calling):
    spec, data = pack("y", rows(7))
    calling.say(Reply(calling.call.id, (spec,)), [data])
    assert (calling.call.model, calling.result(1)) == ("m", rows(8).tolist())


def test_a_function_stops_waiting_for_its_call_when_the_broker_is_lost(calling):
    calling.say(Reset())
    calling.welcome()
    calling.give(2, "f")
    calling.expect(Call)
    assert calling.results == {}
