"""A worker's own shared memory, for the outputs of a pipeline's nodes."""

import pytest

from inferlane_schemas.wire.common import STATE, TensorSpec
from inferlane_schemas.wire.worker import Answer, Released
from inferlane_transport.arena import MIN_SLOT_BYTES
from inferlane_transport.segments import unavailable
from inferlane_worker.batching import shared_memory
from inferlane_worker.batching.shared_memory import Lender
from tests.simulation.memory import Memory

SIZE = MIN_SLOT_BYTES


def lend(lender, value=1, dtype="uint8"):
    tensors = (TensorSpec("big", dtype, (SIZE,)), TensorSpec("small", "uint8", (1,)))
    return lender.lend(Answer(0, 0, 1, tensors), [bytes([value]) * SIZE, b"s"])


@pytest.fixture
def memory():
    return Memory()


@pytest.fixture
def lender(memory):
    """With an arena that the broker has accepted."""
    lender = Lender(memory.create)
    answer, parts = lend(lender)
    assert answer.offsets is None and len(parts[0]) == SIZE
    lender.arena.on_reply(True)
    return lender


def test_a_slot_keeps_its_bytes_until_it_is_released(lender, memory):
    (first, parts), (second, _) = lend(lender, 1), lend(lender, 2)
    assert parts == [b"", b"s"] and first.offsets[1] is None
    segment = memory.attach(lender.offer.segment)
    lender.on_released(Released(first.lease, reusable=True))
    assert lend(lender, 3)[0].offsets == first.offsets
    assert segment.read(second.offsets[0], SIZE) == b"\2" * SIZE


def test_a_streams_state_is_never_lent(lender):
    tensors = (TensorSpec("big", "uint8", (SIZE,)), TensorSpec("", "uint8", (SIZE,), None, STATE))
    _, parts = lender.lend(Answer(0, 0, 1, tensors), [bytes(SIZE)] * 2)
    assert [len(part) for part in parts] == [0, SIZE]


def test_memory_that_a_lost_worker_may_read_is_never_written_again(lender, memory):
    answer, old = lend(lender, 1)[0], lender.offer.segment
    lender.on_released(Released(answer.lease, reusable=False))
    lender.arena.on_reply(True)
    assert lend(lender, 2)[0].offsets and lender.offer.segment != old
    assert memory.attach(old).read(answer.offsets[0], SIZE) == b"\1" * SIZE


def test_a_full_arena_doubles_up_to_its_limit_and_the_rest_use_the_socket(lender, monkeypatch):
    monkeypatch.setattr(shared_memory, "_MAX_ARENA_BYTES", 8 * SIZE)
    lent = []
    for _ in range(16):
        lent.append(lend(lender)[0].offsets is not None)
        lender.arena.on_reply(True)
    assert lent == [True] * 4 + [False] + [True] * 8 + [False] * 3 and lender.arena.size == 8 * SIZE


def test_strings_and_refused_arenas_use_the_socket(lender, memory):
    assert lend(lender, dtype="string")[0].offsets is None
    for other in (Lender(memory.create), Lender(unavailable)):
        lend(other)
        other.arena.on_reply(False)
        other.offer = None
        assert lend(other)[0].offsets is None and other.offer is None


def test_an_arena_that_cannot_grow_stays_in_use(lender):
    lender.arena.create = unavailable
    answers = [lend(lender)[0] for _ in range(5)]
    lender.on_released(Released(answers[0].lease, reusable=True))
    assert answers[4].offsets is None and lend(lender)[0].offsets == answers[0].offsets
