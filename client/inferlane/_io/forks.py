"""Tells the drivers in a forked child that their connections belong to the parent.

An inherited socket accepts messages and delivers none. Shared memory, wake-up descriptors and an event loop's
selector are worse: the child's use of them reaches the parent. So a disowned driver touches none of them. It
refuses every call, except that ending and closing do nothing, so that the child can leave a `with` block.
"""

import os
import weakref
from typing import Protocol


class Driver(Protocol):
    def disown(self) -> None: ...


_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()


def disown_after_fork(driver: Driver) -> None:
    _drivers.add(driver)


def inherited(what: str) -> RuntimeError:
    return RuntimeError(f"{what} cannot be used after a fork; make a new one in this process")


def _disown_all() -> None:
    for driver in _drivers:
        driver.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
