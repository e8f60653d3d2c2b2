"""When a thread polls before it sleeps."""

from contextlib import closing

from inferlane_transport import polling
from inferlane_transport.polling import Waiter, Wakeup


def test_it_polls_only_after_several_brief_waits_in_a_row(monkeypatch):
    yields = []
    monkeypatch.setattr(polling, "_BRIEF_S", 10.0)
    monkeypatch.setattr(polling.os, "sched_yield", lambda: yields.append(None))
    with closing(Wakeup()) as silent:
        waiter, polled = Waiter(), []
        for eager in (True, True, True, True, False, True):
            yields.clear()
            assert waiter.wait([silent.fd], 0.05, eager) == []
            polled.append(bool(yields))
    assert polled == [False, False, False, False, False, True]
