"""Delivers a signal at a chosen point of the code under test."""

import gc
import inspect
import signal
import sys
from contextlib import contextmanager

SIGNAL = signal.SIGUSR1
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Interrupt(KeyboardInterrupt):
    pass


def interrupt(*_):
    raise Interrupt


@contextmanager
def handling(handler=interrupt, number=SIGNAL):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


class SignalAt:
    """Counts the points at which CPython runs handlers: a function's entry, and the return of a C call."""

    def __init__(self, point, within=""):
        """Only points in files whose path contains `within` count."""
        self.left, self._within = point, within

    @property
    def sent(self):
        return self.left < 0

    def run(self, action):
        """Whether the action was interrupted."""
        # An interrupt in a finalizer would remove the profiler while CPython is about to call it.
        gc.disable()
        sys.setprofile(self._on_event)
        try:
            action()
        except Interrupt:
            return True
        finally:
            sys.setprofile(None)
            gc.enable()
        return False

    def _on_event(self, frame, event, _):
        # A profiler's exception would skip the `finally` blocks of a generator that is being resumed.
        entry = event == "call" and not frame.f_code.co_flags & _RESUMABLE
        path = frame.f_code.co_filename
        if (entry or event == "c_return") and self._within in path and path != __file__:
            self.left -= 1
            if self.left == -1:
                signal.raise_signal(SIGNAL)


def points(step=1, **options):
    """A `SignalAt` for every `step`th point, until one lies beyond the end of its action."""
    for point in range(0, 20_000, step):
        yield (at := SignalAt(point, **options))
        if not at.sent:
            assert point, "the action had no point to interrupt"
            return
    raise AssertionError("the action never got to its end")
