"""Keeps a join's inputs until every sender has confirmed that it has the result.

A sender that reconnects sends its unanswered requests again, but its partners do not, if they have had their
outcomes. So each partner's package is lent to that one request, which is known by identity and seq and never
by key. The partner keeps a copy too, and lends it again on any broker that it moves to.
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
class _Loan:
    package: Package
    size: int
    borrowers: int


@dataclass(slots=True)
class _Borrower:
    """One sender's requests that others' packages are lent to."""

    loans: dict[int, dict[RequestId, _Loan]] = field(default_factory=dict)
    seqs: list[int] = field(default_factory=list)


class RetainedInputs:
    def __init__(self, admission: Admission, max_bytes: int, patience_s: float) -> None:
        """Past `max_bytes` nothing is lent. Loans to a sender that is away are kept for `patience_s`."""
        self.parties: dict[str, Party] = {}
        self._admission = admission
        self._usage = Usage()
        self.max_bytes = max_bytes
        self._patience_s = patience_s
        self._borrowers: dict[str, _Borrower] = {}
        # Borrowers that are not connected, each with the time when it is given up; earliest first.
        self._absent: dict[str, float] = {}

    def enter(self, party: Party) -> None:
        self.parties[party.identity] = party
        self._absent.pop(party.identity, None)
        self._settle(party.identity, party.confirmed)

    def leave(self, party: Party, may_return: bool, now: float) -> None:
        if self.parties.get(party.identity) is party:
            del self.parties[party.identity]
            if not may_return:
                self._settle(party.identity, math.inf)
            elif party.identity in self._borrowers:
                self._absent[party.identity] = now + self._patience_s

    def confirm(self, party: Party, before_seq: int, others: Iterable[int]) -> None:
        party.confirm(before_seq)
        if borrower := self._borrowers.get(party.identity):
            for seq in others:
                self._give_back_all(borrower, seq)
            if len(borrower.seqs) > 2 * len(borrower.loans) + 64:
                borrower.seqs = sorted(borrower.loans)
        self._settle(party.identity, before_seq)

    def on_joined(self, packages: Collection[Package], now: float) -> None:
        asking = [each.id for each in packages if each.party.source.opening.rebuilds]
        for package in packages:
            if package.request:
                self.lend(package, [each for each in asking if each != package.id], now)

    def lend(self, package: Package, borrowers: Collection[RequestId], now: float) -> None:
        borrowers = tuple({each: None for each in borrowers if not self._has_result(each)})
        size = package.size + RUN_OVERHEAD_BYTES
        if not borrowers or self._usage.bytes + size > self.max_bytes:
            return
        loan = _Loan(replace(package, request=None), size, len(borrowers))
        self._admission.charge(self._usage, 0, size)
        for identity, seq in borrowers:
            borrower = self._borrowers.setdefault(identity, _Borrower())
            if seq not in borrower.loans:
                heapq.heappush(borrower.seqs, seq)
            loans = borrower.loans.setdefault(seq, {})
            if earlier := loans.get(package.id):
                self._give_back(earlier)
            loans[package.id] = loan
            if identity not in self.parties:
                self._absent.setdefault(identity, now + self._patience_s)
        package.party.lend(package, borrowers)

    def _has_result(self, request: RequestId) -> bool:
        party = self.parties.get(request[0])
        return party is not None and request[1] < party.confirmed

    def lent_to(self, package: Package) -> list[Package]:
        """The packages that this request was joined with before."""
        borrower = self._borrowers.get(package.party.identity)
        return [loan.package for loan in borrower.loans.get(package.seq, {}).values()] if borrower else []

    def _settle(self, identity: str, before_seq: float) -> None:
        if borrower := self._borrowers.get(identity):
            while borrower.seqs and borrower.seqs[0] < before_seq:
                self._give_back_all(borrower, heapq.heappop(borrower.seqs))
            if not borrower.loans:
                del self._borrowers[identity]
                self._absent.pop(identity, None)

    def _give_back_all(self, borrower: _Borrower, seq: int) -> None:
        for loan in borrower.loans.pop(seq, {}).values():
            self._give_back(loan)

    def _give_back(self, loan: _Loan) -> None:
        loan.borrowers -= 1
        if not loan.borrowers:
            self._admission.charge(self._usage, 0, -loan.size)
            loan.package.party.take_back(loan.package.seq)

    def give_back_all(self) -> None:
        for identity in list(self._borrowers):
            self._settle(identity, math.inf)

    def next_wake(self) -> float:
        return next(iter(self._absent.values()), math.inf)

    def on_time(self, now: float) -> None:
        while self.next_wake() <= now:
            self._settle(next(iter(self._absent)), math.inf)

    def validate(self) -> int:
        """Returns the bytes that it holds."""
        loans: set[_Loan] = set()
        for identity, borrower in self._borrowers.items():
            assert (identity in self.parties) != (identity in self._absent), "a loan would never end"
            for lent in borrower.loans.values():
                loans.update(lent.values())
        return sum(loan.size for loan in loans)
