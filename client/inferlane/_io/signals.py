"""Keeps Python's signal handlers out of the code that changes a client's state.

A handler runs in the main thread between almost any two steps, and may raise: KeyboardInterrupt, SystemExit,
an alarm's timeout. Masking signals does not prevent that, because another thread then receives the signal and
the main thread still runs the handler. So `shield.call` replaces every Python handler with a stand-in that
only takes note, runs an action, puts the handlers back, and then runs those whose signals came. An exception
therefore comes before the action or after it, never within.

So the shield is down, up, or finishing, which it repeats until no stand-in and no caught signal is left. The
invariant is that each caught signal's handler runs once, and that the user's latest handlers end up in place.

An action that waits must return early once `shield.caught` has an entry, and set `shield.wake` to something
that ends its sleep.
"""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, at ten times the cost.
import ctypes
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_NUMBERS = tuple(sorted(_signal.valid_signals()))
_get_handler, _set_handler = _signal.getsignal, _signal.signal
# Setting a Python handler also overwrites what the kernel has for that signal: the flag that `siginterrupt`
# sets, or a native library's handler. So that is saved and put back, as an opaque `struct sigaction`.
# A system without `siginterrupt`, such as Windows, has no `sigaction` either, and nothing to save.
_sigaction: Callable[..., object] = (
    ctypes.PyDLL(None).sigaction if hasattr(_signal, "siginterrupt") else lambda *_: None
)
# The struct has 152 bytes on Linux, and fewer on macOS and the BSDs.
_NativeAction = ctypes.c_char * 256


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Python refuses any thread but its main one before it looks at the handler, which is invalid here.
        # `threading.main_thread` can name another thread, in a program that embeds Python.
        try:
            _set_handler(_signal.SIGINT, None)
        except (TypeError, ValueError) as refusal:
            self.runs_handlers = isinstance(refusal, TypeError)


def _may_raise(handler: object) -> bool:
    """An event loop's `add_signal_handler` installs a handler that does nothing."""
    return callable(handler) and getattr(handler, "__qualname__", "") != "_sighandler_noop"


def _do_nothing() -> None:
    pass


class SignalShield:
    def __init__(self) -> None:
        # The signals whose handlers are yet to run, with the frames that they arrived in.
        self.caught: dict[int, FrameType | None] = {}
        self.wake: Callable[[], object] = _do_nothing
        self._thread = _ThisThread()
        self._up = False
        # Each mention of a method makes a new object, and `is` needs the same one.
        self._stand_in = self._catch
        # Every signal's handler when last looked at, and the signals among them that need a stand-in.
        self._seen: list[object] = []
        self._guarded: list[int] = []
        self._replaced: dict[int, object] = {}
        self._native = {number: _NativeAction() for number in _NUMBERS}

    def is_needed(self) -> bool:
        """Whether a handler could run in the calling thread now."""
        return not self._up and self._thread.runs_handlers

    def call(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if self._up or not self._thread.runs_handlers:
            return action(*arguments)
        try:
            self._up = True
            self._replace()
            return action(*arguments)
        finally:
            try:
                self._restore()
            finally:
                self._up, self.wake = False, _do_nothing
                if self.caught or self._replaced:
                    self._finish()

    def _replace(self) -> None:
        if (handlers := [*map(_get_handler, _NUMBERS)]) != self._seen:
            self._guarded = [n for n, handler in zip(_NUMBERS, handlers, strict=True) if _may_raise(handler)]
            self._seen = handlers
        for number in self._guarded:
            if (handler := _get_handler(number)) is not self._stand_in:
                native = self._native[number]
                _sigaction(number, None, native)
                # Noted first, because a handler that is still in place may raise after any call.
                self._replaced[number] = handler
                if (latest := _set_handler(number, self._stand_in)) is not handler:
                    # The handler has just run, and installed another.
                    _set_handler(number, latest)
                    del self._replaced[number]
                    self._replace()
                    return
                _sigaction(number, native, None)

    def _restore(self) -> None:
        for number, handler in [*self._replaced.items()]:
            if _get_handler(number) is self._stand_in:
                _set_handler(number, handler)
            _sigaction(number, self._native[number], None)
            # A handler that is back in place may have run already, and installed another.
            if (latest := _get_handler(number)) is not handler:
                _set_handler(number, latest)
            self._replaced.pop(number, None)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self.caught[number] = frame
        if self._up:
            self.wake()
        else:
            # Exceptions from other handlers cut the restoring short.
            self._finish()

    def _finish(self) -> None:
        """Restore what is left and run each caught signal's handler, even if an earlier one raises."""
        try:
            self._restore()
            for number, frame in sorted(self.caught.items()):
                handler = _get_handler(number)
                if number in self.caught:
                    del self.caught[number]
                    if callable(handler):
                        handler(number, frame)
        finally:
            if self.caught or self._replaced:
                self._finish()

    def after_fork(self) -> None:
        """The thread that forked is now the main one. The parent's main thread may have been in `call`."""
        self._thread = _ThisThread()
        self._up, self.wake = False, _do_nothing
        self.caught.clear()
        self._restore()


shield = SignalShield()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shield.after_fork)
