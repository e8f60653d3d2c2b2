"""The accounts and the forecast of sizes, without sockets."""

import numpy as np
import pytest

from inferlane import InferenceError
from inferlane_gateway.room import Caller, Fit, Room
from inferlane_gateway.sizes import Forecast, cost_of
from inferlane_schemas.model_info import ModelInfo, Port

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


def test_no_caller_connection_or_model_takes_all():
    room, connection = Room(64 * MB, 512 * MB), Caller()
    claims = fill(room, 8 * MB, caller=Caller(connection))
    assert len(claims) == 16
    for _ in range(50):
        claims += fill(room, 8 * MB, caller=Caller(connection))
    assert len(claims) == 24
    claims += fill(room, 8 * MB)
    assert len(claims) == 32
    claims += [*fill(room, 8 * MB, "other"), room.claim(64 * MB)]
    assert len(claims) == 49 and room.used <= 512 * MB
    for claim in claims:
        claim.settle(200 * MB)
        claim.release()
    assert room.used == connection.requests == connection.results["m"] == 0


def test_a_request_larger_than_the_room_is_admitted_alone():
    room = Room(64 * MB, 16 * MB)
    with room.claim(60 * MB):
        assert room.fit_of_result(Caller(), "m", MB) is Fit.YES and not room.fits(60 * MB)


def forecast(output_shape):
    ports = (Port("x", "float32", ("N", "M")),), (Port("y", "float32", output_shape),)
    return Forecast(ModelInfo("m", "1", "cpu", *ports, False, "", 1, None), 512 * MB)


def basis(sizes, *shape):
    return sizes.basis({"x": (x := np.zeros(shape, np.float32))}, x.nbytes)


def test_declared_shapes_give_the_size():
    sizes = forecast(("N", 1000))
    assert sizes.cost(basis(sizes, 3, 5)) == cost_of(12_000)


def test_names_of_axes_count_only_while_results_agree():
    sizes = forecast(("N", "M"))
    small = basis(sizes, 1, 4)
    assert sizes.cost(small) == 64 * MB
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
    assert sizes.cost(small) == 8 * MB
