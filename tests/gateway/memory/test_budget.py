"""The accounts and the forecast of sizes, without sockets."""

import time
from functools import partial

import numpy as np
import pytest

from inferlane import InferenceError
from inferlane_gateway.forwarding.forecast import Forecast, cost_of
from inferlane_gateway.memory.budget import Caller, Fit, Room
from inferlane_schemas.wire.model_info import ModelInfo, Port

MB = 1 << 20


def fill(room, cost, model="m", caller=None):
    """Reserve results until one must wait."""
    claims = []
    while room.fit_of_result(taker := caller or Caller(), model, cost) is Fit.YES:
        claims.append(room.claim(0, taker))
        claims[-1].reserve(model, cost)
    return claims


@pytest.mark.parametrize("cost", [MB, 100 * MB, 200 * MB, 2000 * MB])
def test_a_room_full_of_requests_has_room_for_a_result(cost):
    room, claims = Room(64 * MB, 512 * MB), []
    with pytest.raises(InferenceError, match="overloaded"):
        while True:
            claims.append(room.claim(MB))
    assert room.fit_of_result(Caller(), "m", cost) is Fit.YES


@pytest.fixture
def spooled(tmp_path, monkeypatch):
    """A room of 1 MiB, with a spool of 8."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    room = Room(MB, MB)
    room.spool.open(8 * MB)
    yield room
    room.spool.close()


def answer(room, data, model="m", on_drop=None):
    claim = room.claim()
    claim.reserve(model, 0)
    return claim, claim.keep([data[:7], b"", memoryview(data)[7:]], on_drop)


def test_no_caller_or_model_takes_all():
    room, caller = Room(64 * MB, 512 * MB), Caller()
    claims = fill(room, 8 * MB, caller=caller)
    assert len(claims) == 16
    claims += fill(room, 8 * MB)
    assert len(claims) == 32
    claims += [*fill(room, 8 * MB, "other"), room.claim(64 * MB)]
    assert len(claims) == 49 and room.used <= 512 * MB
    for claim in claims:
        claim.settle(200 * MB)
        claim.release()
    assert room.used == caller.requests == 0 and not caller.results


def test_a_model_with_free_sizes_has_hundreds_of_requests_in_flight():
    room = Room(64 * MB, 512 * MB)
    room.spool.capacity = 16_384 * MB
    assert len(fill(room, room.jump_cost)) == 256


def test_unread_answers_leave_memory_and_read_the_same(spooled):
    random, held = np.random.default_rng(0), []
    for _ in range(300):
        if len(held) == 10:
            held.pop(random.integers(10))[0].release()
        data = random.bytes(random.integers(10, 400_000))
        held.append((*answer(spooled, data), data))
        assert spooled.used <= MB
        _, body, data = held[random.integers(len(held))]
        start, stop = sorted(map(int, random.integers(len(data) + 1, size=2)))
        assert body.read(start, stop) == data[start:stop] and body.read(0, body.size) == data
    for claim, *_ in held:
        claim.release()
    assert spooled.used == 0


def test_a_full_spool_drops_the_oldest_answer_and_says_so(spooled, caplog):
    dropped = []
    bodies = [answer(spooled, bytes([n]) * MB, on_drop=partial(dropped.append, n))[1] for n in range(12)]
    assert dropped == [0, 1, 2] and caplog.text.count("dropped an answer") == 3
    with pytest.raises(InferenceError, match="dropped"):
        bodies[0].read(0, 1)
    assert [body.read(9, 10)[0] for body in bodies[3:]] == list(range(3, 12))


def test_stopped_readers_lose_their_room_only_after_five_minutes(spooled):
    dropped, now = [], time.monotonic()
    for number in range(5):
        answer(spooled, bytes(MB // 2), on_drop=partial(dropped.append, number))
    spooled.drop_stale("m", now + 290)
    assert spooled.fit_of_result(Caller(), "m", MB // 8) is Fit.ROOM_FULL and not dropped
    assert spooled.fit_of_result(Caller(), "other", MB // 8) is Fit.YES
    spooled.drop_stale("m", now + 400)
    assert spooled.fit_of_result(Caller(), "m", MB // 8) is Fit.YES and dropped == [0]


def test_without_a_folder_a_large_answer_is_served_from_memory(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    room = Room(MB, MB)
    room.spool.open(8 * MB)
    assert "set TMPDIR" in caplog.text
    bodies = [answer(room, b"a" * size)[1] for size in (3 * MB, MB // 4)]
    assert [body.read(0, 1) for body in bodies] == [b"a", b"a"]
    assert room.fit_of_result(Caller(), "m", MB // 8) is Fit.ROOM_FULL


def test_a_request_larger_than_the_room_is_admitted_alone():
    room = Room(64 * MB, 16 * MB)
    with room.claim(60 * MB):
        assert room.fit_of_result(Caller(), "m", MB) is Fit.YES and not room.fits(60 * MB)


def forecast(output_shape):
    ports = (Port("x", "float32", ("N", "M")),), (Port("y", "float32", output_shape),)
    return Forecast(ModelInfo("m", "1", "cpu", *ports, False, "", 1, None), 512 * MB, MB)


def basis(sizes, *shape):
    return sizes.basis({"x": (x := np.zeros(shape, np.float32))}, x.nbytes)


def test_declared_shapes_give_the_size():
    sizes = forecast(("N", 1000))
    assert sizes.cost(basis(sizes, 3, 5)) == cost_of(12_000)
    # Nothing has checked that this model gives a row for each row.
    assert not sizes.is_certain(basis(sizes, 3, 5))
    assert (fixed := forecast((1, 1000))).is_certain(basis(fixed, 3, 5))


def test_names_of_axes_count_only_while_results_agree():
    sizes = forecast(("N", "M"))
    small = basis(sizes, 1, 4)
    assert sizes.cost(small) == 16 * MB
    sizes.learn(small, {"y": None}, 16, 0)
    assert sizes.cost(small) == cost_of(16)
    sizes.learn(small, {"y": None}, 10 * MB, 0)
    assert sizes.cost(small) == cost_of(10 * MB)


def test_a_free_size_follows_the_input_and_forgets_an_old_peak():
    sizes = forecast(("N", "K"))
    small, large = basis(sizes, 1, 4), basis(sizes, 100, 4)
    sizes.learn(small, {"y": None}, 5 * MB, 0)
    assert sizes.cost(large) == cost_of(500 * MB)
    sizes.learn(small, {"y": None}, 16, 30)
    assert sizes.cost(small) == cost_of(5 * MB)
    sizes.learn(small, {"y": None}, 16, 61)
    assert sizes.cost(small) == MB
