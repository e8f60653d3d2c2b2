"""Tells the runners in a forked child that their connections belong to the parent.

An inherited socket accepts messages and delivers none. Shared memory, wake-up descriptors and an event loop's
selector are worse: the child's use of them reaches the parent. So a disowned runner touches none of them. It
refuses every call, except that ending and closing do nothing, so that the child can leave a `with` block.
"""

import os
import weakref
from typing import Protocol


class Runner(Protocol):
    def disown(self) -> None: ...


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


def disown_after_fork(runner: Runner) -> None:
    _runners.add(runner)


def inherited(what: str) -> RuntimeError:
    return RuntimeError(f"{what} cannot be used after a fork; make a new one in this process")


def _disown_all() -> None:
    for runner in _runners:
        runner.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
