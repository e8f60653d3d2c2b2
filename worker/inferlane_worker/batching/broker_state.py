"""A worker's dealings over one connection to one broker. After a reconnection, job ids mean nothing."""

from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.worker import Answers, BatchReport, Credit, Stuck
from inferlane_transport.segments import Attach, unavailable
from inferlane_worker.batching.answers import AnswerCollector
from inferlane_worker.batching.shared_memory import Mappings


class BrokerState:
    def __init__(self, pulse: str = "", attach: Attach = unavailable) -> None:
        """`pulse` is the token of the connection's pulse."""
        self.pulse = pulse
        self.collector = AnswerCollector()
        self.mappings = Mappings(attach)
        self.reports: list[BatchReport] = []
        self.credits: dict[str, Credit] = {}
        self.must_register = True
        self.has_registered = False
        # The job on trial that the broker has yet to be told of.
        self.trying: int | None = None
        # Jobs that were given up with a run that hung.
        self.stuck: list[Stuck] = []
        self._said_stalled: tuple[str, ...] = ()

    @property
    def has_answers(self) -> bool:
        return bool(self.collector.answers) or self.trying is not None or bool(self.stuck)

    def answers(self, stalled: tuple[str, ...]) -> Parts | None:
        """The message that is due, if one is."""
        if not (self.has_answers or self.reports or stalled != self._said_stalled):
            return None
        collector, self.collector = self.collector, AnswerCollector()
        message = Answers(collector.answers, self.reports, self.credits or None, stalled, self.trying)
        self.reports, self.credits, self.trying, self._said_stalled = [], {}, None, stalled
        return encode(message, collector.payload)
