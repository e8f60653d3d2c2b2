"""Matches the inputs that different producers send for one model or pipeline, by their keys."""

import math
from collections.abc import Callable, Collection
from functools import partial

from inferlane_broker.dispatch import Dispatcher
from inferlane_broker.pipelines.composite import Composite
from inferlane_schemas.config import JoinConfig
from inferlane_schemas.errors import NOT_ALIGNED, quoted
from inferlane_schemas.messages import Answer, Failure


class Join:
    def __init__(
        self,
        name: str,
        config: JoinConfig,
        dispatcher: Dispatcher,
        inputs: Callable[[], Collection[str] | None],
    ) -> None:
        """`inputs` gives the names that make a group complete, once they are known."""
        self._name = name
        self._config = config
        self._dispatcher = dispatcher
        self._inputs = inputs
        self._timeout_s = config.timeout_s if isinstance(config.timeout_s, float) else math.inf
        # Oldest first, each with the time when it gives up.
        self._groups: dict[str | int, tuple[Composite, float]] = {}

    @property
    def groups(self) -> int:
        return len(self._groups)

    def add(self, part: Composite, now: float) -> None:
        if self.missing(part) == []:
            part.submit(self._dispatcher, now)
            return
        group = self._groups[part.key][0] if part.key in self._groups else None
        if group and (repeated := group.parts.keys() & part.parts.keys()):
            self._refuse(part, f"input {quoted(min(repeated))} is already waiting", now)
            return
        if group is None:
            if not part.waiting():
                return
            group = part
            self._groups[part.key] = (group, now + self._timeout_s)
        else:
            group.requests += part.requests
            if group.rows is not None and part.rows not in (None, group.rows):
                del self._groups[group.key]
                self._refuse(group, f"one producer sent {group.rows} row(s) and another {part.rows}", now)
                return
            group.parts |= part.parts
            group.rows = part.rows if group.rows is None else group.rows
        group.on_withdrawal(partial(self._forget, group.key))
        if self.missing(group) == []:
            del self._groups[group.key]
            group.submit(self._dispatcher, now)
        elif len(self._groups) > self._config.max_groups:
            self._give_up(f"before {self._config.max_groups} later groups", now)

    def review(self, now: float) -> None:
        """Groups may have been complete before anyone knew what the model takes."""
        for key in [key for key, (group, _) in self._groups.items() if self.missing(group) == []]:
            self._groups.pop(key)[0].submit(self._dispatcher, now)

    def next_wake(self) -> float:
        return next(iter(self._groups.values()))[1] if self._groups else math.inf

    def on_time(self, now: float) -> None:
        while self.next_wake() <= now:
            self._give_up(f"within {self._timeout_s:g} s", now)

    def _forget(self, key: str | int, now: float) -> None:
        del self._groups[key]

    def missing(self, group: Composite) -> list[str] | None:
        inputs = self._inputs()
        return None if inputs is None else [name for name in inputs if name not in group.parts]

    def _give_up(self, when: str, now: float) -> None:
        group, _ = self._groups.pop(next(iter(self._groups)))
        why = f"{', '.join(map(quoted, self.missing(group) or ())) or 'a worker'} did not come {when}"
        if self._config.incomplete == "deliver":
            group.remark = self._failure(group, why)
            group.submit(self._dispatcher, now)
        else:
            self._refuse(group, why, now)

    def _refuse(self, group: Composite, why: str, now: float) -> None:
        group.end(self._dispatcher, Answer(0, 0, 1, error=self._failure(group, why)), [], now)

    def _failure(self, group: Composite, why: str) -> Failure:
        key = quoted(group.key) if isinstance(group.key, str) else group.key
        return Failure(NOT_ALIGNED, f"{quoted(self._name)}, key {key}: {why}")
