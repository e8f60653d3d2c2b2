"""A `Broker` on a fake clock, with clients and workers played by the test."""

from collections import defaultdict

from inferlane_broker.broker import Broker
from inferlane_broker.capacity.outbox import Send
from inferlane_broker.metrics.export import BrokerCollector, MetricsSnapshot
from inferlane_schemas.config.tables import BrokerConfig
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import Ask, Hello, Open, Outcomes, Requests, Run
from inferlane_schemas.wire.common import Heartbeat, TensorSpec
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.worker import DIALECT, Answer, Answers, Credit, Jobs, Offer, Register, Stuck
from inferlane_transport import shared_memory

ROW = (TensorSpec("x", "int64", (1,)),)


def offer(model="m", rows=8, batch=8, batch_s=0.0005, size=1 << 30, inputs=(), version="v1"):
    info = ModelInfo(model, version, "fake", inputs, (), True, "", batch, "x")
    return Offer(info, Credit(rows, size, batch, batch_s))


def registration(name, offers, **more):
    return Register(name, 1, "cpu", 1, offers, dialect=DIALECT, **more)


class BrokerRig:
    def __init__(self, models=("m",), **config):
        self.now = 0.0
        self.broker = Broker(BrokerConfig(**config), models, self.now)
        self.broker.attach = shared_memory.attach
        # The peers that send heartbeats as time passes.
        self.living = []
        self.mail = defaultdict(list)
        self._decoders = {False: codec.to_client(), True: codec.to_worker()}
        self._peers = 0
        # Clients that do not read their sockets.
        self.stopped = set()
        self._receipts = []

    def new_peer(self):
        self._peers += 1
        return b"%d" % self._peers

    def step(self):
        self.turn()
        while self.broker.pipelines.slices.unfinished:
            self.turn()

    def turn(self):
        for send in self.broker.step(self.now):
            message, payload = self._decoders[send.to_worker].decode(send.parts)
            if not isinstance(message, Heartbeat):
                self.mail[send.peer].append((message, payload))
            if send.receipt:
                self._receipts.append((send.peer, send.receipt))
        if left := [each for each in self._receipts if each[0] not in self.stopped]:
            self._receipts = [each for each in self._receipts if each[0] in self.stopped]
            for peer, receipt in left:
                self.broker.on_sent(peer, receipt, self.now)
            self.turn()

    def advance_to(self, when):
        while self.now < when:
            self.now = max(self.now, min(when, self.broker.next_wake()))
            for peer in self.living:
                peer.handle(peer.peer, codec.encode(Heartbeat()), self.now)
            self.step()

    def status(self):
        return self.broker.status(Ask(0, streams=True), self.now)


class Peer:
    def __init__(self, rig, handle):
        self.rig, self.handle, self.peer = rig, handle, rig.new_peer()
        rig.living.append(self)

    def say(self, message, payload=()):
        self.handle(self.peer, codec.encode(message, payload), self.rig.now)
        self.rig.step()

    def heard(self, kind):
        return [message for message, _ in self.rig.mail[self.peer] if isinstance(message, kind)]

    def vanish(self):
        self.rig.living.remove(self)


def kill(worker):
    worker.vanish()
    worker.rig.broker.on_unreachable(Send(True, worker.peer, []), worker.rig.now)
    worker.rig.step()


class FakeClient(Peer):
    """Has stream 0 open. Each request's one value is its tag."""

    def __init__(self, rig, model="m", **opening):
        super().__init__(rig, rig.broker.on_client)
        self.seq = 0
        self.say(Hello(self.peer.decode()))
        if model:
            self.say(Open(0, model, epoch=self.peer.decode(), **opening))

    def send(self, *tags, **terms):
        """One run."""
        self.send_raw(ROW, [b"".join(tag.to_bytes(8, "little") for tag in tags)], len(tags), **terms)

    def send_raw(self, tensors, payload, count=1, **terms):
        self.seq += count
        self.say(Requests([Run(0, self.seq - count, count, tensors, **terms)]), payload)

    @property
    def outcomes(self):
        return [outcome for message in self.heard(Outcomes) for outcome in message.outcomes]

    @property
    def endings(self):
        """(seq, error code or None) for each request, as they came."""
        return [(o.seq + i, o.error and o.error.code) for o in self.outcomes for i in range(o.count)]


class FakeWorker(Peer):
    """Answers each request with its own input."""

    def __init__(self, rig, **credit):
        super().__init__(rig, rig.broker.on_worker)
        self._answered = set()
        self.offer(offer(**credit))

    def offer(self, *offers, **more):
        self.say(registration(self.peer.decode(), list(offers), **more))

    @property
    def held(self):
        """The jobs not yet answered, each with its part."""
        mail = [item for item in self.rig.mail[self.peer] if isinstance(item[0], Jobs)]
        jobs = [pair for message, parts in mail for pair in zip(message.jobs, parts, strict=True)]
        return [(job, part) for job, part in jobs if job.id not in self._answered]

    @property
    def tags(self):
        return [tag for _, part in self.held for tag in memoryview(part).cast("q")]

    def answer(self, index=0, **more):
        job, part = self.held[index]
        self._answered.add(job.id)
        self.say(Answers([Answer(job.id, 0, job.count, job.tensors, **more)], []), [part])
        return list(memoryview(part).cast("q"))

    def hang(self, *tags):
        """Give up all that it holds, of which the jobs with these tags were running."""
        running = [job.id for job, part in self.held if {*tags} & {*memoryview(part).cast("q")}]
        self._answered.update(ids := [job.id for job, _ in self.held])
        self.say(Stuck(ids, running))

    def answer_all(self):
        """Returns the tags in the order that they came."""
        tags = []
        while self.held:
            tags += self.answer()
        return tags


def metric_families(rig):
    """A whole snapshot of the rig's broker, taken at once."""
    for _ in BrokerCollector(rig.broker, lambda: rig.now).fill(snapshot := MetricsSnapshot()):
        pass
    return snapshot.families
