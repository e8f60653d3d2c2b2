"""Requests that repeat their connection's last one, and so pass aiohttp by."""

import time
from contextlib import contextmanager

import numpy as np
import pytest

from inferlane_gateway.protocols.oip import http, reading, repeats
from inferlane_gateway.protocols.oip.repeats import Pattern
from tests.support.gateway import gateway_in_thread, http_request, http_response, narrow_connection
from tests.support.graphs import assert_same, normal, parse, save
from tests.support.models import affine
from tests.support.service import serve, until

# Gives the places of the positive values, so the output's shape follows the contents. It fails on a 9.
PLACES = parse(
    """(int64[1,3] x) => (float[2,K] y) {
        known = Gather(table, x) places = NonZero(known) y = Cast<to=1>(places) }""",
    table=np.arange(5),
)


@contextmanager
def caller(address):
    with narrow_connection(address) as connection, connection.makefile("rb") as file:

        def ask(*pieces):
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.002)
            return http_response(file)

        ask.connection, ask.file = connection, file
        yield ask


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repeats")
    with serve(save(PLACES, folder, "places"), save(affine(), folder, "affine")) as service:
        service.folder = folder
        yield service


@pytest.fixture
def counted(service, monkeypatch):
    """A caller, and for each request so far whether it was decoded or went as a repeat."""
    ways = []
    monkeypatch.setattr(repeats, "_ARRIVAL_S", 30)
    for owner, name, way in ((http, "decode_request", "decoded"), (Pattern, "submit", "repeat")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, way=way: (ways.append(way), real(*a))[1])
    with gateway_in_thread(service.endpoint) as at, caller(at["http"]) as ask:
        yield ask, ways


def places(*values):
    return http_request("places", {"x": np.array([values])})


def test_each_repeat_gets_its_own_result_however_it_is_cut(counted):
    ask, ways = counted
    for seed, cut in enumerate([0, 0, 1, 40, -13, -1]):
        request = http_request("affine", {"x": (x := normal(1, 3, seed=seed))})
        assert_same(ask(request[:cut], request[cut:]), 2 * x + 1)
    assert ways == ["decoded", *["repeat"] * 5]


def test_a_repeat_whose_body_stalls_fails_as_any_request_does(counted, monkeypatch):
    ask, _ = counted
    ask(places(1, 0, 0))
    monkeypatch.setattr(repeats, "_ARRIVAL_S", 0.01)
    monkeypatch.setattr(reading, "_STALLED_S", 0.05)
    assert "the body broke off" in ask(places(1, 0, 0)[:-1])


def test_an_error_or_another_shape_is_answered_without_running_again(service, counted):
    ask, ways = counted

    def received():
        with service.client() as client:
            return client.status()["received"]

    before = received()
    assert ask(places(1, 0, 0)).tolist() == [[0], [0]]
    assert "model_failed" in ask(places(9, 0, 0))
    assert ask(places(0, 1, 1)).tolist() == [[0, 0], [1, 2]]
    assert ask(places(0, 0, 1)).tolist() == [[0], [2]]
    assert ways == ["decoded", *["repeat"] * 3] and received() == before + 4


def test_other_requests_and_pipelined_ones_keep_their_order(counted):
    ask, _ = counted
    ask(places(1, 0, 0))
    assert_same(ask(http_request("affine", {"x": (x := normal(2, 3))})), 2 * x + 1)
    ask(places(1, 0, 0))
    for place in range(30):
        ask.connection.sendall(places(*np.eye(3, dtype=int)[place % 3]))
    assert [http_response(ask.file)[1, 0] for _ in range(30)] == [0, 1, 2] * 10


def test_a_body_that_looks_like_a_repeat_is_only_a_body(counted):
    ask, ways = counted
    ask(inner := places(1, 0, 0))
    outer = f"POST /nowhere HTTP/1.1\r\nHost: x\r\nContent-Length: {len(inner)}\r\n\r\n".encode()
    assert "no route" in ask(outer)
    assert ask(inner, places(0, 1, 0)).tolist() == [[0], [1]]
    assert ways == ["decoded"] * 2


def test_repeats_follow_a_new_version_of_the_model(tmp_path):
    x = np.ones((1, 3), np.float32)
    with (
        serve(save(affine(), tmp_path, "m")) as service,
        gateway_in_thread(service.endpoint) as at,
        caller(at["http"]) as ask,
    ):
        assert [ask(http_request("m", {"x": x}))[0, 0] for _ in range(2)] == [3, 3]
        save(parse("(float[N,3] x) => (float[N,6] z) { z = Concat<axis=1>(x, x) }"), tmp_path, "m")
        until(lambda: ask(http_request("m", {"x": x})).shape == (1, 6))


def test_a_caller_that_leaves_withdraws_its_repeat(gateway):
    request = http_request("pairs", {"x": normal(1, 8)})
    with gateway.client() as client:
        with caller(gateway.at["http"]) as ask:
            partner = client.submit("pairs", normal(1, 8))
            ask(request), partner.result()
            ask.connection.sendall(request)
            until(lambda: client.status()["pending"] == 1)
        until(lambda: client.status()["pending"] == 0)
