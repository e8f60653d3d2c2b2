"""One stream's state, as bytes that only workers can read: what each step starts from, and what it leaves.

A stream has one state for each *site*: its model, or each node of its pipeline that has state. A step adds a
version, under its request's seq. Once that request's outcome leaves, the version is the *saved* one, and the
outcome carries the saved state of all sites to the producer. So the producer always holds the state after the
last outcome that it has, and a stream that it opens with that goes on exactly, on any broker.
The saved state has a checksum of its steps, by which consumers know that they have seen the same ones.

Versions that are not yet saved are charged to the stream as results. The saved ones are in the `StateRoom`.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from typing import Annotated
from zlib import crc32

import msgspec

from inferlane_broker.capacity.admission import Admission, Usage
from inferlane_schemas.config.tables import BrokerConfig
from inferlane_schemas.errors import INVALID_INPUT, OVERLOADED, TOO_LARGE, InferenceError
from inferlane_schemas.wire.client import Lineage
from inferlane_schemas.wire.codec import Buffer
from inferlane_schemas.wire.common import Failure, Number

# Stands for state that is lost, until a request has been told so. No model has this site.
UNKNOWN = {"?": b"?"}
_MAX_SITES = 1024
# An estimate for the Python objects around one site's state.
SITE_OVERHEAD_BYTES = 256


class Saved(msgspec.Struct, array_like=True, gc=False):
    """The state after the outcomes that have left. `since` and `checksum` are as in `Lineage`."""

    by_site: Annotated[dict[str, bytes], msgspec.Meta(max_length=_MAX_SITES)] = {}
    since: Number = 0
    checksum: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] = 0


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Saved).decode


def _size(lengths: Mapping[str, int]) -> int:
    """The room that states of these lengths take, by site."""
    return sum(SITE_OVERHEAD_BYTES + len(site) + length for site, length in lengths.items())


class StateRoom:
    """The limits on the saved state of one stream and of all. Requests must always have room beside it."""

    def __init__(self, admission: Admission, config: BrokerConfig) -> None:
        self.admission = admission
        self.usage = Usage()
        self.total_bytes = admission.max_bytes // 4
        self.stream_bytes = min(config.max_state_mb << 20, config.limits().request_bytes, self.total_bytes)

    def refusal(self, stream_bytes: int, more: int, is_restored: bool = False) -> Failure | None:
        """Why a stream's state may not grow by `more` bytes, to `stream_bytes`."""
        if stream_bytes > self.stream_bytes:
            return Failure(
                TOO_LARGE,
                f"the stream's state would take {stream_bytes} bytes; the limit is {self.stream_bytes}; keep "
                "less, or raise max_state_mb and max_queue_mb in the broker's configuration",
            )
        # A producer that reconnects may find its earlier stream still here, or this broker already full.
        if self.usage.bytes + more > self.total_bytes * (2 if is_restored else 1):
            return Failure(
                OVERLOADED,
                f"all streams' state together may take {self.total_bytes} bytes; end some streams, or raise "
                "max_queue_mb in the broker's configuration",
            )
        return None

    def read(self, kept: Buffer) -> Saved:
        """The state that a producer has kept. Raises InferenceError."""
        self._check_restored(len(kept))
        try:
            saved = _decode(kept)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise InferenceError(INVALID_INPUT, "the stream's state is not one that a broker gave") from None
        self._check_restored(_size({site: len(state) for site, state in saved.by_site.items()}))
        return saved

    def _check_restored(self, size: int) -> None:
        if failure := self.refusal(size, size, is_restored=True):
            raise InferenceError(failure.code, failure.message)


class StateStore:
    """Empty bytes stand for no state, from which a step starts as the stream's first does."""

    def __init__(self, room: StateRoom, usage: Usage, saved: Saved, is_named: bool) -> None:
        """Only a named stream has consumers, and so needs a lineage."""
        self._room = room
        self._admission = room.admission
        self._usage = usage
        self._is_named = is_named
        self._saved = dict(saved.by_site)
        self._since, self._checksum = saved.since, saved.checksum
        # For each site, the versions that are not yet saved, by seq; and the length of its largest.
        self._versions = defaultdict[str, deque[tuple[int, bytes]]](deque)
        self._claims: dict[str, int] = {}
        # The requests with `end_segment` whose outcomes have yet to leave.
        self._ends: deque[int] = deque()
        self._is_news = False
        self._fit_claims()

    def end_segments(self, seq: int, count: int) -> None:
        self._ends.extend(range(seq, seq + count))

    def before(self, site: str, seq: int) -> bytes:
        """The state that this request's step starts from."""
        since, state = -1, self._saved.get(site, b"")
        if versions := self._versions.get(site):
            since, state = next((each for each in reversed(versions) if each[0] < seq), (since, state))
        if (ends := self._ends) and bisect_left(ends, since) != bisect_left(ends, seq):
            return b""
        return state

    def put(self, site: str, seq: int, state: bytes) -> Failure | None:
        """Record the state after this request's step, unless it is past a limit."""
        if (length := len(state)) > self._claims.get(site, 0):
            claims = self._claims | {site: length}
            size, more = _size(claims), _size(claims) - _size(self._claims)
            if failure := self._room.refusal(size, more):
                return failure
            self._claims = claims
            self._admission.charge(self._room.usage, 0, more)
        self._versions[site].append((seq, state))
        self._admission.charge_results(self._usage, length)
        return None

    @property
    def sites(self) -> Collection[str]:
        """Those that have any version with state."""
        return self._claims

    def is_used_after(self, site: str, seq: int) -> bool:
        """Whether a later request has taken its step there. That is so only if this one was restarted."""
        return bool((versions := self._versions.get(site)) and versions[-1][0] > seq)

    def discard(self, site: str, seq: int) -> None:
        """The site has no state after this request. If later ones used it, the next will find it lost too."""
        if not self.is_used_after(site, seq):
            if (versions := self._versions.get(site)) and versions[-1][0] == seq:
                self._admission.charge_results(self._usage, -len(versions.pop()[1]))
            self.put(site, seq, b"")

    def save(self, end_seq: int) -> tuple[bytes | None, Lineage | None]:
        """The outcomes before `end_seq` have left. Returns what the producer must keep, if that changed."""
        since, before, shrunk = self._since, self._checksum, False
        for site, versions in self._versions.items():
            while versions and versions[0][0] < end_seq:
                seq, state = versions.popleft()
                self._saved[site], self._since, self._is_news = state, end_seq, True
                self._admission.charge_results(self._usage, -len(state))
                if len(state) != self._claims.get(site):
                    shrunk = True
                if self._is_named:
                    # A sum, since the order of the sites differs between brokers.
                    self._checksum = (self._checksum + crc32(f"{seq} {site}".encode())) & 0xFFFFFFFF
        while self._ends and self._ends[0] < end_seq:
            self._ends.popleft()
            self._since = end_seq
            self._is_news = shrunk = self._is_news or bool(self._saved)
            self._saved.clear()
        if shrunk:
            self._fit_claims()
        if not self._saved:
            self._checksum = 0
        lineage = Lineage(since, before, self._checksum) if self._is_named else None
        if not self._is_news:
            return None, lineage
        self._is_news = False
        return _encode(Saved(self._saved, self._since, self._checksum)) if self._saved else b"", lineage

    def _fit_claims(self) -> None:
        self._saved = {site: state for site, state in self._saved.items() if state}
        self._versions = defaultdict(deque, {site: each for site, each in self._versions.items() if each})
        claims: dict[str, int] = {}
        pending = ((site, state) for site, versions in self._versions.items() for _, state in versions)
        for site, state in (*self._saved.items(), *pending):
            if state:
                claims[site] = max(claims.get(site, 0), len(state))
        self._admission.charge(self._room.usage, 0, _size(claims) - _size(self._claims))
        self._claims = claims

    def replace_all(self, saved: dict[str, bytes]) -> None:
        self._admission.charge_results(self._usage, -self._pending_bytes())
        self._saved, self._is_news = dict(saved), True
        self._versions.clear()
        self._fit_claims()

    def _pending_bytes(self) -> int:
        return sum(len(state) for versions in self._versions.values() for _, state in versions)

    def validate(self) -> int:
        """Returns the bytes that it has charged."""
        for site, versions in self._versions.items():
            seqs = [seq for seq, _ in versions]
            assert seqs == sorted(set(seqs)), f"the steps at {site!r} are out of order, or repeated: {seqs}"
        assert all(len(state) <= self._claims[site] for site, state in self._saved.items())
        return _size(self._claims) + self._pending_bytes()
