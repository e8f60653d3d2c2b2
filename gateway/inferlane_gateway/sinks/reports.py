"""A sink's log lines, kept few: one for each trouble, one for its end, and gaps at a limited rate.

The process that runs a sink puts its name on each line.
"""

from dataclasses import dataclass

from inferlane_gateway import log
from inferlane_gateway.sinks.messages import Message
from inferlane_schemas.errors import printable, quoted

# After a gap's line, that stream's further gaps are summed up for this long.
QUIET_S = 30.0
# A trouble whose wording keeps changing gets this many lines.
_MAX_REASONS = 3


@dataclass
class _Quiet:
    until: float
    gaps: int = 0
    results: int = 0
    latest: Message | None = None


def _described(gap: Message) -> str:
    assert gap.cause
    seqs = f"perhaps from seq {gap.seq}" if gap.is_open else f"seq {gap.seq} to {gap.end - 1}"
    return f"{seqs} of epoch {printable(gap.epoch)}: {gap.cause.text}"


class Reports:
    def __init__(self, server: str, password: str | None) -> None:
        self._server, self._password = server, password
        # For each stream, and under None for the whole server.
        self._reasons: dict[str | None, set[str]] = {}
        self._latest: dict[str | None, str] = {}
        self._quiet: dict[str, _Quiet] = {}

    @property
    def latest_trouble(self) -> str | None:
        """The whole server's, or else any stream's."""
        return self._latest.get(None) or next(iter(self._latest.values()), None)

    def trouble(self, stream: str | None, reason: str) -> None:
        # A server's reply may quote what it was sent.
        reason = printable(reason.replace(self._password, "***") if self._password else reason)
        self._latest[stream] = f"cannot publish {self._to(stream)}: {reason}"
        reasons = self._reasons.setdefault(stream, set())
        if reason not in reasons and len(reasons) < _MAX_REASONS:
            reasons.add(reason)
            log.warning("%s; retrying", self._latest[stream])

    def recovered(self, stream: str | None) -> None:
        self._latest.pop(stream, None)
        if self._reasons.pop(stream, None):
            log.info("publishing %s again", self._to(stream))

    def gap(self, gap: Message, now: float) -> None:
        if quiet := self._quiet.get(gap.stream):
            quiet.gaps += 1
            quiet.results += gap.end - gap.seq
            quiet.latest = gap
        else:
            self._quiet[gap.stream] = _Quiet(now + QUIET_S)
            self.gap_at_once(gap)

    def gap_at_once(self, gap: Message) -> None:
        log.warning("stream %s has a gap, %s", quoted(gap.stream), _described(gap))

    def tick(self, now: float) -> None:
        for stream, quiet in list(self._quiet.items()):
            if now < quiet.until:
                continue
            del self._quiet[stream]
            if quiet.latest:
                self._quiet[stream] = _Quiet(now + QUIET_S)
                text = "stream %s has further gaps (%d, with %d results in all); the latest is %s"
                latest = _described(quiet.latest)
                log.warning(text, quoted(stream), quiet.gaps, quiet.results, latest)

    def _to(self, stream: str | None) -> str:
        return f"to {self._server}" if stream is None else f"stream {quoted(stream)} to {self._server}"
