"""Keeps a join's inputs until every sender has confirmed that it has the result.

A sender that reconnects sends its unanswered requests again, but partners that have had their outcomes do
not. So each partner's package is retained for that request, its dependent, which is known by identity and seq
and never by key. The partner keeps a copy too, and restores it on any broker that it moves to.
"""

import heapq
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from inferlane_broker.capacity.admission import Admission, Usage
from inferlane_broker.outcomes.ordering import RUN_OVERHEAD_BYTES
from inferlane_broker.pipelines.inlets.packages import Package, Party
from inferlane_broker.pipelines.inlets.snapshots import RequestId


@dataclass(eq=False, slots=True)
class _Retained:
    package: Package
    size: int
    dependents: int


@dataclass(slots=True)
class _Dependent:
    """The packages that are kept for one sender's requests, by the request's seq. `seqs` is a heap."""

    by_seq: dict[int, dict[RequestId, _Retained]] = field(default_factory=dict)
    seqs: list[int] = field(default_factory=list)


class RetainedInputs:
    def __init__(self, admission: Admission, patience_s: float) -> None:
        """Nothing is kept past the limit from `resize`, or for a sender that is away for `patience_s`."""
        self.parties: dict[str, Party] = {}
        self._admission = admission
        self._usage = Usage()
        self._max_bytes = 0
        self._patience_s = patience_s
        self._dependents: dict[str, _Dependent] = {}
        # Dependents that are not connected, each with the time when it expires, earliest first.
        self._absent: dict[str, float] = {}

    def resize(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    def enter(self, party: Party) -> None:
        self.parties[party.identity] = party
        self._absent.pop(party.identity, None)
        self._settle(party.identity, party.confirmed)

    def leave(self, party: Party, may_return: bool, now: float) -> None:
        if self.parties.get(party.identity) is party:
            del self.parties[party.identity]
            if not may_return:
                self._settle(party.identity, math.inf)
            elif party.identity in self._dependents:
                self._absent[party.identity] = now + self._patience_s

    def confirm(self, party: Party, before_seq: int, others: Iterable[int]) -> None:
        party.confirm(before_seq)
        if dependent := self._dependents.get(party.identity):
            for seq in others:
                self._release_for(dependent, seq)
            if len(dependent.seqs) > 2 * len(dependent.by_seq) + 64:
                dependent.seqs = sorted(dependent.by_seq)
        self._settle(party.identity, before_seq)

    def on_joined(self, packages: Collection[Package], now: float) -> None:
        asking = [each.id for each in packages if each.party.source.opening.rebuilds]
        for package in packages:
            if package.request:
                self.retain(package, [each for each in asking if each != package.id], now)

    def retain(self, package: Package, dependents: Collection[RequestId], now: float) -> None:
        dependents = tuple({each: None for each in dependents if not self._has_result(each)})
        size = package.size + RUN_OVERHEAD_BYTES
        if not dependents or self._usage.bytes + size > self._max_bytes:
            return
        entry = _Retained(replace(package, request=None), size, len(dependents))
        self._admission.charge(self._usage, 0, size)
        for identity, seq in dependents:
            dependent = self._dependents.setdefault(identity, _Dependent())
            if seq not in dependent.by_seq:
                heapq.heappush(dependent.seqs, seq)
            retained = dependent.by_seq.setdefault(seq, {})
            if earlier := retained.get(package.id):
                self._release(earlier)
            retained[package.id] = entry
            if identity not in self.parties:
                self._absent.setdefault(identity, now + self._patience_s)
        package.party.retain(package, dependents)

    def _has_result(self, request: RequestId) -> bool:
        party = self.parties.get(request[0])
        return party is not None and request[1] < party.confirmed

    def joined_before(self, package: Package) -> list[Package]:
        """The packages that this request was joined with before."""
        dependent = self._dependents.get(package.party.identity)
        entries = dependent.by_seq.get(package.seq, {}) if dependent else {}
        return [entry.package for entry in entries.values()]

    def _settle(self, identity: str, before_seq: float) -> None:
        if dependent := self._dependents.get(identity):
            while dependent.seqs and dependent.seqs[0] < before_seq:
                self._release_for(dependent, heapq.heappop(dependent.seqs))
            if not dependent.by_seq:
                del self._dependents[identity]
                self._absent.pop(identity, None)

    def _release_for(self, dependent: _Dependent, seq: int) -> None:
        for entry in dependent.by_seq.pop(seq, {}).values():
            self._release(entry)

    def _release(self, entry: _Retained) -> None:
        entry.dependents -= 1
        if not entry.dependents:
            self._admission.charge(self._usage, 0, -entry.size)
            entry.package.party.release(entry.package.seq)

    def release_all(self) -> None:
        for identity in list(self._dependents):
            self._settle(identity, math.inf)

    def next_wake(self) -> float:
        return next(iter(self._absent.values()), math.inf)

    def on_time(self, now: float) -> None:
        while self.next_wake() <= now:
            self._settle(next(iter(self._absent)), math.inf)

    def validate(self) -> int:
        """Returns the bytes that it holds."""
        held: set[_Retained] = set()
        for identity, dependent in self._dependents.items():
            assert (identity in self.parties) != (identity in self._absent), "an input would be kept for ever"
            for entries in dependent.by_seq.values():
                held.update(entries.values())
        return sum(entry.size for entry in held)
