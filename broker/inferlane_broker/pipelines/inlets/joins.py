"""Matches the inputs that different producers send for one model or pipeline, by their keys.

The first package with a key opens a group. The group runs once it has every input. If it times out first, or
`max_groups` pushes it out, it is refused or runs incomplete, as configured. A group is closed as soon as none
of its requests waits any more.

A producer with `overflow="block"` may be far ahead of its partners, and loses nothing by that. Its groups
wait in its own queue, a lane, where each match restarts their timeout. A group leaves the lane when a later
one is matched first. Only groups outside a lane count towards `max_groups`.

A key that comes from `seq` means the same to two producers only while both stay in one epoch. So a stream is
bound to the partners that it is first matched with, and is never matched by `seq` with their successors.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from inferlane_broker.pipelines.inlets.combined_request import run_together
from inferlane_broker.pipelines.inlets.packages import Package, Party
from inferlane_broker.pipelines.inlets.retained_inputs import RetainedInputs
from inferlane_broker.pipelines.inlets.snapshots import Key, RequestId
from inferlane_broker.scheduling.task import State
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_schemas.config.tables import JoinConfig
from inferlane_schemas.errors import NOT_ALIGNED, quoted
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.worker import Answer
from inferlane_transport.timers import Timers

_RESTARTED = "a producer has restarted, so their seq no longer count the same items; give each item a key"
_MAY_HAVE_RESTARTED = "; if a producer has restarted, seq no longer lines up, so give each item a key"


@dataclass(eq=False, slots=True)
class _Group:
    key: Hashable
    # The group's timeout counts from this time, or from its lane's last match.
    since: float
    members: dict[RequestId, Package] = field(default_factory=dict)
    lane: Party | None = None


@dataclass(slots=True)
class _Lane:
    # Each group, with the seq of this producer's package in it.
    groups: OrderedDict[_Group, int] = field(default_factory=OrderedDict)
    matched_at: float = -math.inf

    def before(self, seq: int) -> list[_Group]:
        return list(takewhile(lambda group: self.groups[group] < seq, self.groups))


@dataclass(eq=False, repr=False)
class Join:
    _name: str
    _config: JoinConfig
    _tracker: Tracker
    retained: RetainedInputs
    # Gives the names that make a group complete, once they are known.
    _inputs: Callable[[], Collection[str] | None]

    def __post_init__(self) -> None:
        self._timeout_s = self._config.timeout_s if isinstance(self._config.timeout_s, float) else math.inf
        self.groups: dict[Hashable, _Group] = {}
        self._lanes: dict[Party, _Lane] = {}
        self._outside_lanes: OrderedDict[_Group, None] = OrderedDict()
        self._timeouts = Timers[_Group](lambda group: self.groups.get(group.key) is group)

    def missing(self, packages: Collection[Package]) -> list[str] | None:
        if (inputs := self._inputs()) is None:
            return None
        return [name for name in inputs if not any(name in package.by_input for package in packages)]

    def add(self, package: Package, now: float) -> None:
        earlier = self.retained.joined_before(package)
        packages = [package, *(each for each in earlier if not package.party.other_partner(each))]
        if (missing := self.missing(packages)) is None:
            # The model's inputs are not known yet, so the package waits for `review` under a key of its own.
            self._enter([package], object(), now)
        elif not (missing or self._has_optional_inputs_for(packages)):
            self._run(packages, None, now)
        elif package.by_seq and package.party.misaligned:
            self._refuse([package], _RESTARTED, now)
        elif self._may_enter(package, now) and (package.waiting or package.key in self.groups):
            self._enter(packages, package.key, now)

    def _has_optional_inputs_for(self, packages: list[Package]) -> bool:
        group = self.groups.get(packages[0].key)
        waiting = {name for member in group.members.values() for name in member.by_input} if group else None
        return bool(waiting and all(waiting.isdisjoint(package.by_input) for package in packages))

    def restore(self, package: Package, dependents: Collection[RequestId], now: float) -> None:
        """Take back a package that has had its outcome, and that these requests may need again."""
        self.retained.retain(package, dependents, now)
        members = group.members if (group := self.groups.get(package.key)) else {}
        waiting = [members[each] for each in dependents if each in members]
        if waiting and not any(member.party.other_partner(package) for member in waiting):
            self._enter([package], package.key, now)

    def _may_enter(self, package: Package, now: float) -> bool:
        """Check the package against those that wait under its key, and refuse any that conflict."""
        if not (group := self.groups.get(package.key)):
            return True
        for member in list(group.members.values()):
            if member.id not in group.members or (member.id == package.id and not member.waiting):
                continue
            if member.id == package.id:
                self._refuse([package], "another stream has the same epoch", now)
                return False
            if repeated := member.by_input.keys() & package.by_input.keys():
                self._refuse([package], f"input {quoted(min(repeated))} is already waiting", now)
                return False
            if restarted := self._find_restart(member, package):
                self._refuse_restarted(group, member, package, restarted, now)
                if package in restarted:
                    return False
            elif None not in (member.rows, package.rows) and member.rows != package.rows:
                why = f"one producer sent {member.rows} row(s) and another {package.rows}"
                self._refuse([*self._close(group), package], why, now)
                return False
        return True

    def _find_restart(self, one: Package, another: Package) -> list[Package]:
        """If either sender is bound to a third, mark the misaligned ones. Returns the packages to refuse."""
        refused = []
        for bound, other in ((one, another), (another, one)):
            if identity := bound.party.other_partner(other):
                partner = self.retained.parties.get(identity)
                # If the bound stream is ending, the other may begin a new epoch of both producers.
                is_stray = not (other.party.partners or bound.party.source.ending)
                if is_stray:
                    other.party.mark_misaligned()
                if not partner:
                    bound.party.mark_misaligned()
                if not partner or partner.source.ending:
                    refused.append(bound)
                if is_stray or bound not in refused:
                    refused.append(other)
        return refused

    def _refuse_restarted(
        self, group: _Group, member: Package, package: Package, refused: list[Package], now: float
    ) -> None:
        strays = [each.party for each in (member, package) if each.party.misaligned]
        for waiting in list(self.groups.values()) if strays else [group]:
            for each in list(waiting.members.values()):
                if each in refused or (each.by_seq and each.party in strays):
                    # The refusal of an earlier member may have closed the group.
                    waiting.members.pop(each.id, None)
                    self._refuse([each], _RESTARTED, now)
            self._on_withdrawal(waiting, now)
        if package in refused:
            self._refuse([package], _RESTARTED, now)

    def _enter(self, packages: list[Package], key: Hashable, now: float) -> None:
        if not (group := self.groups.get(key)):
            group = self.groups[key] = _Group(key, now)
            self._outside_lanes[group] = None
            if self._timeout_s < math.inf:
                self._timeouts.add(now + self._timeout_s, group)
        for package in packages:
            others = (each for each in group.members.values() if each.id != package.id)
            if any(each.by_input.keys() & package.by_input.keys() for each in others):
                continue
            if package.request or package.id not in group.members:
                group.members[package.id] = package
            if request := package.waiting:
                self._tracker.on_withdrawal(request, partial(self._on_withdrawal, group))
                if not group.lane and package.party.source.opening.overflow == "block":
                    del self._outside_lanes[group]
                    group.lane = package.party
                    self._lanes.setdefault(group.lane, _Lane()).groups[group] = package.seq
        if self.missing(group.members.values()) == []:
            self._on_complete(group, now)
        else:
            self._on_withdrawal(group, now)
        while len(self._outside_lanes) > self._config.max_groups:
            self._give_up(next(iter(self._outside_lanes)), timed_out=False, now=now)

    def _on_complete(self, group: _Group, now: float) -> None:
        for member in group.members.values():
            if lane := self._lanes.get(member.party):
                for each in reversed(lane.before(member.seq)):
                    self._leave_lane(each)
                    each.since = max(each.since, lane.matched_at)
                    # Its partner has gone on without it, so it is the first to give way.
                    self._outside_lanes[each] = None
                    self._outside_lanes.move_to_end(each, last=False)
                lane.matched_at = now
        self._run(self._close(group), None, now)

    def _close(self, group: _Group) -> list[Package]:
        del self.groups[group.key]
        if group.lane:
            self._leave_lane(group)
        else:
            del self._outside_lanes[group]
        members, group.members = list(group.members.values()), {}
        return members

    def _leave_lane(self, group: _Group) -> None:
        assert group.lane
        del (waiting := self._lanes[group.lane].groups)[group]
        if not waiting:
            del self._lanes[group.lane]
        group.lane = None

    def _on_withdrawal(self, group: _Group, now: float) -> None:
        if self.groups.get(group.key) is group and not any(each.waiting for each in group.members.values()):
            self._close(group)

    def _run(self, packages: list[Package], remark: Failure | None, now: float) -> None:
        if len(packages) > 1:
            for package in packages:
                for other in packages:
                    if other.party is not package.party:
                        package.party.bind(other)
            self.retained.on_joined(packages, now)
        # The sender of the first input leads: a function with `request` is told of its request.
        first = next(iter(self._inputs() or ()), "")
        run_together(
            self._tracker, sorted(packages, key=lambda each: first not in each.by_input), remark, now
        )

    def review(self, now: float) -> None:
        """Add the packages that came before anyone knew what the model takes."""
        if self._inputs() is not None:
            early = [each for each in self.groups.values() if not isinstance(each.key, str | int)]
            # Adding one package may end the requests of others, so all groups are closed first.
            for package in [package for group in early for package in self._close(group)]:
                if package.waiting:
                    self.add(package, now)

    def holds_up_a_stream(self) -> bool:
        """Whether some stream's oldest request waits here."""
        members = (member for group in self.groups.values() for member in group.members.values())
        return any(member.waiting and member.party.source.is_next(member.seq) for member in members)

    def next_wake(self) -> float:
        return min(self._timeouts.next_due(), self.retained.next_wake())

    def on_time(self, now: float) -> None:
        for group in self._timeouts.pop_due(now):
            since = max(group.since, self._lanes[group.lane].matched_at) if group.lane else group.since
            if since + self._timeout_s > now:
                self._timeouts.add(since + self._timeout_s, group)
            else:
                self._give_up(group, timed_out=True, now=now)
        self.retained.on_time(now)

    def _give_up(self, group: _Group, timed_out: bool, now: float) -> None:
        crowded = f"with {self._config.max_groups} other groups waiting"
        when = f"within {self._timeout_s:g} s" if timed_out else crowded
        packages = self._close(group)
        why = f"{', '.join(map(quoted, self.missing(packages) or ())) or 'a worker'} did not come {when}"
        if timed_out and any(package.by_seq for package in packages):
            why += _MAY_HAVE_RESTARTED
        if self._config.incomplete == "deliver":
            self._run(packages, self._failure(packages[0].key, why), now)
        else:
            self._refuse(packages, why, now)

    def _refuse(self, packages: list[Package], why: str, now: float) -> None:
        answer = Answer(0, 0, 1, error=self._failure(packages[0].key, why))
        for package in packages:
            if request := package.waiting:
                self._tracker.end(request, answer, [], now)

    def _failure(self, key: Key, why: str) -> Failure:
        shown = quoted(key) if isinstance(key, str) else key
        return Failure(NOT_ALIGNED, f"{quoted(self._name)}, key {shown}: {why}")

    def validate(self) -> int:
        """Returns the bytes of the retained inputs."""
        in_lanes = sum(len(lane.groups) for lane in self._lanes.values())
        assert len(self.groups) == in_lanes + len(self._outside_lanes), "a group is in no order"
        for group in self.groups.values():
            states = {request.state for member in group.members.values() if (request := member.waiting)}
            assert states == {State.GATHERING}, f"a group's requests are {states}"
        return self.retained.validate()
