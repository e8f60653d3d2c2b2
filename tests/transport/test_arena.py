from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlane_transport import shared_memory
from inferlane_transport.arena import Arena
from inferlane_transport.segments import HEADER_BYTES

pytestmark = pytest.mark.skipif(not shared_memory.SUPPORTED, reason="shared memory needs Linux")

SIZE = 64 << 10


def offered():
    arena = Arena(SIZE, shared_memory.create)
    return arena, arena.offer()


def test_memory_is_reserved_by_the_first_offer_only():
    arena = Arena(SIZE, shared_memory.create)

    assert arena.take(1) is None
    assert arena.offer() and arena.offer() is None
    assert Arena(0, shared_memory.create).offer() is None


def test_a_slot_is_what_the_broker_reads_at_its_offset():
    arena, offer = offered()
    arena.take(5000)
    slot = arena.take(3)
    slot.view[:] = b"abc"

    assert shared_memory.attach(offer.segment).read(slot.offset, 3) == b"abc"


def test_a_refused_arena_gives_no_more_slots_and_keeps_those_it_gave():
    arena, _ = offered()
    slot = arena.take(3)
    slot.view[:] = b"abc"
    arena.on_reply(False)

    assert not arena.accepted and arena.take(1) is None and slot.view == b"abc"


def test_without_memory_nothing_is_offered_or_accepted(monkeypatch):
    monkeypatch.setattr(shared_memory, "SUPPORTED", False)
    arena, offer = offered()
    arena.on_reply(True)

    assert offer is None and not arena.accepted and arena.take(1) is None


@given(st.lists(st.tuples(st.booleans(), st.integers(1, SIZE // 3)), max_size=40))
def test_slots_never_overlap_and_all_the_space_comes_back(steps):
    arena, _ = offered()
    held = []
    for give_back, number in steps:
        if give_back and held:
            arena.give_back(held.pop(number % len(held)))
        elif slot := arena.take(number):
            assert len(slot.view) == number and slot.offset >= HEADER_BYTES
            held.append(slot)
        spans = sorted((slot.offset, slot.offset + len(slot.view)) for slot in held)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    for slot in held:
        arena.give_back(slot)

    assert arena.take(SIZE + 1) is None and arena.take(SIZE) and arena.take(1) is None


def test_the_arenas_of_one_process_share_a_limit(monkeypatch):
    monkeypatch.setattr("inferlane_transport.arena._reserved", {})
    monkeypatch.setattr("inferlane_transport.arena._PROCESS_BYTES", 2 << 20)
    first, second, third = (Arena(1 << 20, shared_memory.create) for _ in range(3))
    assert first.offer() and second.offer()
    assert (third.offer(), third.take(4096)) == (None, None)
    first.release()
    assert third.offer() and third.take(4096)
