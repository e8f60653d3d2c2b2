"""What a worker has yet to tell one broker. Each connection starts afresh, as job ids do not outlive it."""

from collections.abc import Iterable

from inferlane_schemas.wire.codec import Buffer, Parts, compact, encode
from inferlane_schemas.wire.worker import Answer, Answers, BatchReport, Credit, Stuck
from inferlane_transport.segments import Attach, Create, unavailable
from inferlane_worker.batching.shared_memory import Lender, Mappings


class BrokerState:
    """The `Worker`'s record for one connection. `pulse` is the token of its `PulseConnection`."""

    def __init__(self, pulse: str = "", attach: Attach = unavailable, create: Create = unavailable) -> None:
        self.pulse = pulse
        self.mappings = Mappings(attach)
        self.lender = Lender(create)
        # The jobs whose results may be lent, until they are answered.
        self.may_lend: set[int] = set()
        self.answers: list[Answer] = []
        self.reports: list[BatchReport] = []
        self.credits: dict[str, Credit] = {}
        self.must_register = True
        self.has_registered = False
        # The id of the job whose final retry is about to start.
        self.starting_retry: int | None = None
        # Jobs that were given up because an execution timed out.
        self.stuck: list[Stuck] = []
        self._payload: Parts = []
        self._said_stalled: tuple[str, ...] = ()

    @property
    def has_answers(self) -> bool:
        return bool(self.answers) or self.starting_retry is not None or bool(self.stuck)

    def add_answer(self, answer: Answer, parts: Iterable[Buffer] = ()) -> None:
        if answer.id in self.may_lend:
            self.may_lend.remove(answer.id)
            answer, parts = self.lender.lend(answer, list(parts))
        self.answers.append(answer)
        self._payload += parts

    def take_answers(self, stalled: tuple[str, ...]) -> list[Parts]:
        """An `Answers` message if there is any news, and then the offer of any new shared memory."""
        if not (self.has_answers or self.reports or stalled != self._said_stalled):
            return []
        message = Answers(self.answers, self.reports, self.credits or None, stalled, self.starting_retry)
        parts = compact(message, self._payload)
        self.answers, self._payload, self.reports, self.credits = [], [], [], {}
        self.starting_retry, self._said_stalled = None, stalled
        offer, self.lender.offer = self.lender.offer, None
        return [parts, encode(offer)] if offer else [parts]
