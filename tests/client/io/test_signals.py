"""The shield that defers signal handlers, with a signal at each of its own steps."""

import signal
import threading

import pytest

from inferlane._io.signals import shield
from tests.support.interrupts import SIGNAL, Interrupt, handling, interrupt, points
from tests.support.service import script


def test_an_action_runs_wholly_or_not_at_all_and_no_signal_is_lost():
    def action():
        done.append(1)
        done.append(2)

    on_ctrl_c = signal.getsignal(signal.SIGINT)
    with handling():
        for at in points():
            done = []
            assert at.run(lambda: shield.call(action)) == at.sent
            assert done in ([], [1, 2])
            assert (signal.getsignal(SIGNAL), signal.getsignal(signal.SIGINT)) == (interrupt, on_ctrl_c)


def test_two_signals_at_once_both_reach_their_handlers():
    def note_and_raise(number, _):
        seen.append(number)
        raise Interrupt

    def action():
        signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGUSR1)
        seen.append("done")

    seen = []
    with handling(note_and_raise), handling(note_and_raise, signal.SIGUSR2), pytest.raises(Interrupt):
        shield.call(action)
    assert seen == ["done", signal.SIGUSR1, signal.SIGUSR2]


def test_a_handler_that_replaces_itself_stays_replaced():
    with handling():
        for at in points():
            signal.signal(SIGNAL, lambda *_: signal.signal(SIGNAL, signal.SIG_IGN))
            at.run(lambda: shield.call(int))
            assert (signal.getsignal(SIGNAL) == signal.SIG_IGN) == at.sent
            # Python reports a signal that the kernel delivers although it is ignored.
            signal.raise_signal(SIGNAL)


def test_other_threads_leave_the_handlers_alone():
    seen = []
    with handling():
        thread = threading.Thread(target=lambda: seen.append(shield.call(signal.getsignal, SIGNAL)))
        thread.start()
        thread.join()
    assert seen == [interrupt]


def test_a_native_handler_on_top_of_pythons_survives():
    source = """
        import faulthandler, signal, sys
        from inferlane._io.signals import shield

        signal.signal(signal.SIGUSR1, lambda *_: print("python"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        shield.call(signal.raise_signal, signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
    """
    with script(source) as program:
        assert program.wait() == 0
        assert program.log.count("most recent call first") == program.log.count("python\n") == 2
