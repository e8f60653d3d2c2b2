"""One stream's state, as bytes that only workers can read: what each step starts from, and what it leaves.

A stream has one state for each *site*: its model, or each node of its pipeline that has state. A step adds a
version, under its request's seq. Once that request's outcome leaves, the version is the *saved* one, and the
outcome carries the saved state of all sites to the producer. So the producer always holds the state after the
last outcome that it has, and a stream that it opens with that goes on exactly, on any broker.
The saved state has a checksum of its steps, by which consumers know that they have seen the same ones.

Versions that are not yet saved are charged to the stream as results. The saved ones are in the `StateRoom`.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection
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


def _size(site: str, state: bytes) -> int:
    return SITE_OVERHEAD_BYTES + len(site) + len(state)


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
        self._check_restored(sum(map(_size, saved.by_site, saved.by_site.values())))
        return saved

    def _check_restored(self, size: int) -> None:
        if failure := self.refusal(size, size, is_restored=True):
            raise InferenceError(failure.code, failure.message)


class StateStore:
    """Empty bytes stand for no state, from which a step starts as the stream's first does."""

    def __init__(self, room: StateRoom, usage: Usage, saved: Saved) -> None:
        self._room = room
        self._admission = room.admission
        self._usage = usage
        self._saved = dict(saved.by_site)
        self._since, self._checksum = saved.since, saved.checksum
        # For each site, the versions that are not yet saved, by seq; and the room taken for its largest.
        self._versions: dict[str, deque[tuple[int, bytes]]] = {}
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
        for version in reversed(self._versions.get(site, ())):
            if version[0] < seq:
                since, state = version
                break
        if (ends := self._ends) and bisect_left(ends, since) != bisect_left(ends, seq):
            return b""
        return state

    def put(self, site: str, seq: int, state: bytes) -> Failure | None:
        """Record the state after this request's step, unless it is past a limit."""
        if state and (more := (size := _size(site, state)) - self._claims.get(site, 0)) > 0:
            if failure := self._room.refusal(sum(self._claims.values()) + more, more):
                return failure
            self._claims[site] = size
            self._admission.charge(self._room.usage, 0, more)
        if (versions := self._versions.get(site)) is None:
            versions = self._versions[site] = deque()
        versions.append((seq, state))
        self._admission.charge_results(self._usage, len(state))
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

    def save(self, end_seq: int) -> tuple[bytes | None, Lineage]:
        """The outcomes before `end_seq` have left. Returns what the producer must keep, if that changed."""
        saved, since, before = self._saved, self._since, self._checksum
        shrunk, is_news, self._is_news = False, self._is_news, False
        for site, versions in self._versions.items():
            while versions and versions[0][0] < end_seq:
                seq, state = versions.popleft()
                saved[site], self._since = state, end_seq
                # A sum, since the order of the sites differs between brokers.
                self._checksum = (self._checksum + crc32(f"{seq} {site}".encode())) & 0xFFFFFFFF
                self._admission.charge_results(self._usage, -len(state))
                shrunk = shrunk or not state or _size(site, state) != self._claims.get(site)
                is_news = True
        while self._ends and self._ends[0] < end_seq:
            self._ends.popleft()
            self._since = end_seq
            is_news = shrunk = is_news or bool(saved)
            saved.clear()
        if shrunk:
            self._fit_claims()
        if not self._saved:
            self._checksum = 0
        lineage = Lineage(since, before, self._checksum)
        if not is_news:
            return None, lineage
        return _encode(Saved(self._saved, self._since, self._checksum)) if self._saved else b"", lineage

    def _fit_claims(self) -> None:
        self._saved = {site: state for site, state in self._saved.items() if state}
        self._versions = {site: versions for site, versions in self._versions.items() if versions}
        claims: dict[str, int] = {}
        pending = ((site, state) for site, versions in self._versions.items() for _, state in versions)
        for site, state in (*self._saved.items(), *pending):
            if state:
                claims[site] = max(claims.get(site, 0), _size(site, state))
        self._admission.charge(self._room.usage, 0, sum(claims.values()) - sum(self._claims.values()))
        self._claims = claims

    def replace_all(self, saved: dict[str, bytes]) -> None:
        self._admission.charge_results(self._usage, -self._pending_bytes())
        self._saved, self._versions, self._is_news = dict(saved), {}, True
        self._fit_claims()

    def _pending_bytes(self) -> int:
        return sum(len(state) for versions in self._versions.values() for _, state in versions)

    def validate(self) -> int:
        """Returns the bytes that it has charged."""
        for site, versions in self._versions.items():
            seqs = [seq for seq, _ in versions]
            assert seqs == sorted(set(seqs)), f"the steps at {site!r} are out of order, or repeated: {seqs}"
        assert all(len(state) <= self._claims[site] for site, state in self._saved.items())
        return sum(self._claims.values()) + self._pending_bytes()
