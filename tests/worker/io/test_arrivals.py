"""When jobs that waited in a socket are taken to have arrived. The broker's clock starts at another time."""

import pytest

from inferlane_worker.io.arrivals import Arrivals


@pytest.fixture
def arrivals():
    """It has read one message at once: the broker's 500 s is the worker's 10 s."""
    arrivals = Arrivals()
    assert arrivals.time_of(500.0, 10.0, 10.0) == 10.0
    return arrivals


def test_a_message_that_waited_is_dated_by_the_brokers_clock(arrivals):
    assert [arrivals.time_of(sent, 11.0, 11.1) for sent in (501.02, 501.07)] == pytest.approx([11.02, 11.07])


def test_a_first_message_is_dated_when_it_is_read():
    assert Arrivals().time_of(500.0, 9.0, 10.0) == 10.0


@pytest.mark.parametrize(("jump_s", "first"), [(3600, 11.1), (-3600, 11.0)])
def test_a_clock_that_jumps_costs_at_most_one_execution_s_time(arrivals, jump_s, first):
    assert arrivals.time_of(501.05 + jump_s, 11.0, 11.1) == first
    assert arrivals.time_of(502.0 + jump_s, 12.0, 12.0) == 12.0
    assert arrivals.time_of(503.05 + jump_s, 13.0, 13.1) == pytest.approx(13.05)
