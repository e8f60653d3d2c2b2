"""The memory budget and the forecast of sizes, without sockets."""

import asyncio
import time
from functools import partial

import numpy as np
import pytest

from inferlane import InferenceError
from inferlane_gateway.forwarding.forecast import Forecast, cost_of
from inferlane_gateway.memory.budget import CallerUsage, MemoryBudget, ResultFit
from inferlane_schemas.wire.model_info import ModelInfo, Port, TextInfo

MB = 1 << 20


def fill(budget, cost, model="m", caller=None):
    """Reserve results until one must wait."""
    reservations = []
    while budget.fit_of_result(taker := caller or CallerUsage(), model, cost) is ResultFit.YES:
        reservations.append(budget.admit(0, taker))
        reservations[-1].expect_result(model, cost)
    return reservations


@pytest.mark.parametrize("cost", [MB, 100 * MB, 200 * MB, 2000 * MB])
def test_a_budget_full_of_requests_has_room_for_a_result(cost):
    budget, reservations = MemoryBudget(64 * MB, 512 * MB), []
    with pytest.raises(InferenceError, match="overloaded"):
        while True:
            reservations.append(budget.admit(MB))
    assert budget.fit_of_result(CallerUsage(), "m", cost) is ResultFit.YES


def test_states_take_room_from_results_and_leave_enough_for_one():
    budget = MemoryBudget(64 * MB, 512 * MB)
    assert budget.count_state("a", 100 * MB) and not budget.count_state("b", 29 * MB)
    assert budget.count_state("a", 100 * MB), "a state that has not grown is not to blame"
    assert budget.count_state("b", 28 * MB)
    results = fill(budget, MB) + fill(budget, MB, "other")
    # The second model's first result needs only some room.
    assert len(results) == 384 - 128 + 1
    for reservation in results:
        reservation.release()
    with pytest.raises(InferenceError, match="overloaded"):
        while True:
            budget.admit(MB)
    assert budget.fit_of_result(CallerUsage(), "m", MB) is ResultFit.YES


@pytest.fixture
def spooled(tmp_path, monkeypatch):
    """A budget of 1 MiB, with a spool of 8."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    budget = MemoryBudget(MB, MB)
    budget.spool.open(8 * MB)
    yield budget
    budget.spool.close()


def store(budget, data, model="m", on_drop=None):
    reservation = budget.admit()
    reservation.expect_result(model, 0)
    return reservation, reservation.keep([data[:7], b"", memoryview(data)[7:]], on_drop)


def test_no_caller_or_model_takes_all():
    budget, caller = MemoryBudget(64 * MB, 512 * MB), CallerUsage()
    reservations = fill(budget, 8 * MB, caller=caller)
    assert len(reservations) == 16
    reservations += fill(budget, 8 * MB)
    assert len(reservations) == 32
    reservations += [*fill(budget, 8 * MB, "other"), budget.admit(64 * MB)]
    assert len(reservations) == 49 and budget.used <= 512 * MB
    for reservation in reservations:
        reservation.set_unread(200 * MB)
        reservation.release()
    assert budget.used == caller.requests == 0 and not caller.results


def test_a_model_with_free_sizes_has_hundreds_of_requests_in_flight():
    budget = MemoryBudget(64 * MB, 512 * MB)
    budget.spool.capacity = 16_384 * MB
    assert len(fill(budget, budget.unknown_size_cost)) == 256


def test_unread_responses_leave_memory_and_read_the_same(spooled):
    random, held = np.random.default_rng(0), []
    for _ in range(300):
        if len(held) == 10:
            held.pop(random.integers(10))[0].release()
        data = random.bytes(random.integers(10, 400_000))
        held.append((*store(spooled, data), data))
        assert spooled.used <= MB
        _, body, data = held[random.integers(len(held))]
        start, stop = sorted(map(int, random.integers(len(data) + 1, size=2)))
        assert body.read(start, stop) == data[start:stop] and body.read(0, body.size) == data
    for reservation, *_ in held:
        reservation.release()
    assert spooled.used == 0


def test_a_full_spool_drops_the_oldest_response_and_says_so(spooled, caplog):
    dropped = []
    bodies = [store(spooled, bytes([n]) * MB, on_drop=partial(dropped.append, n))[1] for n in range(12)]
    assert dropped == [0, 1, 2] and caplog.text.count("dropped a response") == 3
    with pytest.raises(InferenceError, match="dropped"):
        bodies[0].read(0, 1)
    assert [body.read(9, 10)[0] for body in bodies[3:]] == list(range(3, 12))


def test_stopped_readers_lose_their_responses_only_after_five_minutes(spooled):
    dropped, now = [], time.monotonic()
    for number in range(5):
        store(spooled, bytes(MB // 2), on_drop=partial(dropped.append, number))
    spooled.drop_stale("m", now + 290)
    assert spooled.fit_of_result(CallerUsage(), "m", MB // 8) is ResultFit.BUDGET_FULL and not dropped
    assert spooled.fit_of_result(CallerUsage(), "other", MB // 8) is ResultFit.YES
    spooled.drop_stale("m", now + 400)
    assert spooled.fit_of_result(CallerUsage(), "m", MB // 8) is ResultFit.YES and dropped == [0]


def test_without_a_folder_a_large_response_is_served_from_memory(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    budget = MemoryBudget(MB, MB)
    budget.spool.open(8 * MB)
    assert "set TMPDIR" in caplog.text
    bodies = [store(budget, b"a" * size)[1] for size in (3 * MB, MB // 4)]
    assert [body.read(0, 1) for body in bodies] == [b"a", b"a"]
    assert budget.fit_of_result(CallerUsage(), "m", MB // 8) is ResultFit.BUDGET_FULL


def test_a_request_larger_than_the_budget_is_admitted_alone():
    budget = MemoryBudget(64 * MB, 16 * MB)
    with budget.admit(60 * MB):
        assert budget.fit_of_result(CallerUsage(), "m", MB) is ResultFit.YES and not budget.fits(60 * MB)


def test_room_is_limited_and_given_back():
    budget = MemoryBudget(max_request_bytes=1 << 20, total_bytes=2 << 20)
    with budget.admit(1 << 20), pytest.raises(InferenceError, match="overloaded"):
        budget.admit(1 << 20)
    assert budget.used == 0


def test_room_stays_taken_for_work_that_outlives_its_caller():
    async def run():
        budget, work = MemoryBudget(1 << 20, 2 << 20), asyncio.Future()
        with budget.admit(1000) as reservation:
            reservation.hold_until(work)
        assert budget.used > 1000
        work.set_result(None)
        await asyncio.sleep(0)
        assert budget.used == 0

    asyncio.run(run())


def forecast(output_shape):
    ports = (Port("x", "float32", ("N", "M")),), (Port("y", "float32", output_shape),)
    return Forecast(ModelInfo("m", "1", "cpu", *ports, False, "", 1, None), 512 * MB, MB)


def hint(sizes, *shape):
    return sizes.hint({"x": (x := np.zeros(shape, np.float32))}, x.nbytes)


def test_declared_shapes_give_the_size():
    sizes = forecast(("N", 1000))
    assert sizes.cost(hint(sizes, 3, 5)) == cost_of(12_000)
    # Nothing has checked that this model gives a row for each row.
    assert not sizes.is_certain(hint(sizes, 3, 5))
    assert (fixed := forecast((1, 1000))).is_certain(hint(fixed, 3, 5))


@pytest.mark.parametrize(
    ("shape", "is_certain"), [((2, "rows"), True), (("T", "N"), False), (("K", 1), False)]
)
def test_rows_on_another_axis_give_the_size(shape, is_certain):
    ports = (Port("x", "float32", ("T", "N")),), (Port("y", "float32", shape),)
    axes = {"row_axis": 1, "other_row_axes": (("x", 1), ("y", 1))}
    sizes = Forecast(ModelInfo("m", "1", "cpu", *ports, True, "", 8, "x", **axes), 512 * MB, MB)
    assert sizes.is_certain(hint(sizes, 5, 3)) == is_certain
    assert sizes.cost(hint(sizes, 5, 3)) == (cost_of(24) if is_certain else 16 * MB)


def test_names_of_axes_count_only_while_results_agree():
    sizes = forecast(("N", "M"))
    small = hint(sizes, 1, 4)
    assert sizes.cost(small) == 16 * MB
    sizes.learn(small, {"y": None}, 16, 0)
    assert sizes.cost(small) == cost_of(16)
    sizes.learn(small, {"y": None}, 10 * MB, 0)
    assert sizes.cost(small) == cost_of(10 * MB)


def test_a_free_size_follows_the_input_and_forgets_an_old_peak():
    sizes = forecast(("N", "K"))
    small, large = hint(sizes, 1, 4), hint(sizes, 100, 4)
    sizes.learn(small, {"y": None}, 5 * MB, 0)
    assert sizes.cost(large) == cost_of(500 * MB)
    sizes.learn(small, {"y": None}, 16, 30)
    assert sizes.cost(small) == cost_of(5 * MB)
    sizes.learn(small, {"y": None}, 16, 61)
    assert sizes.cost(small) == MB


@pytest.mark.parametrize(
    ("feed", "rows"),
    [
        ({"text": np.array("a", object)}, 1),
        ({"text": np.full((300, 1), "", object)}, 300),
        ({"": np.array(["a", "b"], object)}, 2),
        ({"token_ids": np.ones(9, int)}, 1),
        ({"token_ids": np.ones(9, int), "lengths": np.full(3, 3)}, 3),
    ],
)
def test_text_has_a_certain_size_that_says_nothing_of_the_graph_s_own_outputs(feed, rows):
    ports = (Port("x", "float32", ("N", "M")),), (Port("y", "float32", ("N", "M", 384)),)
    info = ModelInfo("m", "1", "cpu", *ports, True, "", 8, "x", text=TextInfo("embedding", 384, 256))
    sizes = Forecast(info, 512 * MB, MB)
    size = np.empty((rows, 384), np.float32).nbytes + np.empty(rows, np.int64).nbytes
    text = sizes.hint(feed, 100)
    assert sizes.is_certain(text) and sizes.cost(text) == cost_of(size)
    sizes.learn(text, {"embedding": None}, size, 0)
    assert sizes.cost(hint(sizes, 1, 4)) == 16 * MB
