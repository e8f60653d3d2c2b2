"""Runs a stream's requests in order where a model or function has state, and gives each step its state.

Requests wait here, outside their model's queue, and get a `Turn` in the order that they came. So a priority
or a deadline never changes that order. A model's stream has one turn at a time. A pipeline's has several, and
each takes its step at a site once the turn before it has passed that site or has ended. Since a turn waits
only for earlier ones, and those are in the queue or further on, the oldest can always proceed.

A step's task carries its state, so a retry starts from the same. Only an answer that ends the task advances
the state. A request that its pipeline restarts takes its steps again, and they advance nothing.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from inferlane_broker.scheduling.task import Flow, State, Task, Turn
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.state.store import UNKNOWN, StateStore
from inferlane_schemas.errors import STATE_LOST, UNAVAILABLE, quoted
from inferlane_schemas.wire.common import STATE, Failure, TensorSpec

# How far one stream's requests may run ahead of a pipeline's slowest site.
PIPELINE_TURNS = 32
_AWAITING = State.AWAITING
_UNSTARTED = (State.QUEUED, State.PARKED, State.PINNED)
_STARTED = (State.HELD, State.SUSPECT, State.EXECUTING)
_GAINED_STATE = Failure(UNAVAILABLE, "its model was given state while it ran; send it again")


class Steps:
    def __init__(self, tracker: Tracker, store: StateStore, flow: Flow) -> None:
        self.store = store
        # Where the stream's model has state. While there is no such site, requests pass straight through.
        self.sites: tuple[str, ...] = ()
        self._tracker = tracker
        self._flow = flow
        self._max_turns = 1.0
        self._is_model = True
        # The store may have state for sites that the model has no more.
        self._may_have_strays = True
        self._spec = TensorSpec("", "uint8", (0,), None, STATE)
        self._waiting: deque[Task] = deque()
        # Oldest first.
        self._turns: list[Turn] = []

    def follow(self, sites: tuple[str, ...], tasks: Iterable[Task], now: float) -> None:
        """Take the model's sites, as they are now. `tasks` are all of the stream's that could run."""
        if sites and not self.sites:
            self._waiting.clear()
            for task in sorted((each for each in tasks if not each.turn), key=lambda each: each.seq):
                if task.state in _UNSTARTED:
                    self._tracker.move(task, _AWAITING)
                elif task.state in _STARTED:
                    self._tracker.fail(task, _GAINED_STATE, now)
                if task.state is _AWAITING:
                    self._waiting.append(task)
        self.sites, self._is_model, self._may_have_strays = sites, sites == ("",), True
        # With more turns than may run, the later ones could keep out the one that they wait for.
        self._max_turns = 1 if self._is_model else min(PIPELINE_TURNS, self._flow.max_running)
        self._tracker.soon(self._advance)

    def add(self, task: Task, now: float) -> None:
        """Take the stream's next task."""
        if not self.sites and not self._waiting:
            self._tracker.submit(task)
        elif task.count == 1 and self.sites and not (self._waiting or self._turns):
            self._give_turn(task, now)
        else:
            self._tracker.move(task, _AWAITING)
            self._waiting.append(task)
            self._tracker.soon(self._advance)

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    def behind(self) -> Iterator[Task]:
        return (task for task in self._waiting.copy() if task.state is _AWAITING)

    def _advance(self, now: float) -> None:
        tracker, waiting = self._tracker, self._waiting
        while waiting:
            if (task := waiting[0]).state is not _AWAITING:
                waiting.popleft()
            elif not self.sites:
                tracker.submit(waiting.popleft())
            elif self._turns and len(self._turns) >= self._turn_limit(task):
                break
            else:
                self._give_turn(tracker.split(task, 1) if task.count > 1 else waiting.popleft(), now)
        for turn in [each for each in self._turns if each.waiting]:
            entries, turn.waiting = turn.waiting, ()
            for step, on_wait_over in entries:
                if step.state is not _AWAITING:
                    continue
                if not self._may_step(turn, step.site):
                    turn.waiting += ((step, on_wait_over),)
                elif self._may_have_strays and (failure := self._loss(turn, step.site)):
                    tracker.fail(step, failure, now)
                else:
                    on_wait_over(now)
                    self._submit(turn, step)

    def _turn_limit(self, request: Task) -> float:
        """A request with a deadline must wait here, where giving it up wastes nothing, and not at a site."""
        model = self._tracker.catalog.entries.get(self._flow.model)
        if request.deadline < math.inf and model and model.pipeline:
            return min(self._max_turns, model.pipeline.stream_limit)
        return self._max_turns

    def _give_turn(self, request: Task, now: float) -> None:
        turn = request.turn = Turn(self, request)
        self._turns.append(turn)
        if not self._is_model:
            self._tracker.submit(request)
        elif self._may_have_strays and (failure := self._loss(turn, "")):
            self._tracker.fail(request, failure, now)
        else:
            self._submit(turn, request)

    def start(self, turn: Turn, step: Task, on_wait_over: Callable[[float], None]) -> bool:
        if self._may_step(turn, step.site) and not self._may_have_strays:
            self._submit(turn, step)
            return True
        self._tracker.move(step, _AWAITING, on_wait_over)
        turn.waiting += ((step, on_wait_over),)
        self._tracker.soon(self._advance)
        return False

    def _may_step(self, turn: Turn, site: str) -> bool:
        place = self._turns.index(turn)
        return not place or site in self._turns[place - 1].passed

    def _loss(self, turn: Turn, site: str) -> Failure | None:
        """Drop the state of sites that are gone. If this site lacks state, that was probably its own."""
        store, seq = self.store, turn.request.seq
        gone = [each for each in store.sites if each not in self.sites]
        self._may_have_strays = bool(gone)
        if not (
            strays := [each for each in gone if store.before(each, seq) or store.is_used_after(each, seq)]
        ):
            return None
        is_lost = not store.before(site, seq)
        if is_lost or all(store.before(each, seq) for each in self.sites):
            for stray in strays:
                store.discard(stray, seq)
        if not is_lost:
            return None
        cause = "the nodes that have it changed"
        if strays == list(UNKNOWN):
            cause = "its producer did not keep it, or requests have run without it"
        return Failure(
            STATE_LOST,
            f"the stream's state for {quoted(self._flow.model)} is lost, as {cause}; "
            "the next request starts that state from zeros",
        )

    def _submit(self, turn: Turn, step: Task) -> None:
        if state := self.store.before(step.site, turn.request.seq):
            if self._spec.shape[0] != len(state):
                self._spec = TensorSpec("", "uint8", (len(state),), None, STATE)
            step.append(self._spec, state)
        self._tracker.submit(step)

    def on_answer(self, turn: Turn, site: str, error: Failure | None, state: bytes | None) -> Failure | None:
        if error:
            if error.code == STATE_LOST:
                self.store.discard(site, turn.request.seq)
        elif self.sites and site not in turn.passed:
            if state is not None and (failure := self.store.put(site, turn.request.seq, state)):
                return failure
            turn.passed += (site,)
            if turn is not self._turns[-1]:
                self._tracker.soon(self._advance)
        return None

    def on_result_without_state(self) -> None:
        """The model has no state now. Should it get that back, what is stored would lack this request."""
        if self.store.sites and list(self.store.sites) != list(UNKNOWN):
            self.store.replace_all(UNKNOWN)

    def on_end(self, turn: Turn) -> None:
        # Parting them here frees both without the garbage collector.
        turn.request.turn, turn.waiting = None, ()
        self._turns.remove(turn)
        if self._waiting or self._turns:
            self._tracker.soon(self._advance)

    def validate(self) -> int:
        """Returns the bytes that the state is charged as."""
        seqs = [task.seq for task in (*(turn.request for turn in self._turns), *self.behind())]
        assert seqs == sorted(set(seqs)), f"requests take their turns out of order: {seqs}"
        if not self._tracker.is_soon(self._advance):
            assert self._turns or not any(self.behind()), "a turn is given to nobody"
            for turn in self._turns:
                steps = (step for step, _ in turn.waiting if step.state is _AWAITING)
                assert not any(self._may_step(turn, step.site) for step in steps), "a step waits for nothing"
        return self.store.validate()
