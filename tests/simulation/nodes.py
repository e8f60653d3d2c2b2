"""The loops around the real classes: what the server, the worker's threads and the links do with sockets."""

import math
from collections import deque
from functools import partial

from inferlane.core import ClientCore
from inferlane.operations import Operations
from inferlane_broker.core import Broker
from inferlane_schemas import codec
from inferlane_schemas import messages as m
from inferlane_worker.assembly import stage
from inferlane_worker.core import Worker
from inferlane_worker.runner import run
from inferlane_worker.served import Served
from tests.simulation.world import Alarm, Connection
from tests.support.fake_models import BY_ROWS, SINGLY, doubler, fake_model

MODELS = {"batched": BY_ROWS, "single": SINGLY}
# A request that holds this value kills the worker that runs it.
POISON = -2
REDIAL_S = 0.05
_TO_WORKER = codec.to_worker()


class Crash(Exception):
    pass


class BrokerNode:
    def __init__(self, world, config, max_bytes, check):
        self.world, self.config = world, config
        self._max_bytes, self._check = max_bytes, check
        self._alarm = Alarm(world, self._turn)
        self._connections = {}
        self.broker = None

    def start(self):
        self.broker = Broker(self.config, MODELS, self.world.now, name=self.world.random.randbytes(4).hex())
        # The configuration counts in megabytes, which requests this small would never fill.
        self.broker.services.admission.max_bytes = self._max_bytes
        self._alarm.set(self.broker.next_wake())

    def connect(self, line):
        if not self.broker:
            return None
        handle = self.broker.on_worker if isinstance(line.node, WorkerNode) else self.broker.on_client
        peer = b"%d" % len(self._connections)
        self._connections[peer] = Connection(self.world, peer, line, partial(self._receive, handle))
        return self._connections[peer]

    def _receive(self, handle, connection, frames):
        if handle.__self__ is self.broker:
            handle(connection.peer, frames, self.world.now)
            self._alarm.set(self.world.now + self.world.random.random() * 0.0003)

    def _turn(self):
        if not (broker := self.broker):
            return
        now, again = self.world.now, True
        self.world.seen["pause"] += bool(broker.services.paused)
        while again:
            again = False
            for send in broker.step(now):
                if (connection := self._connections[send.peer]).open:
                    connection.down(send.frames)
                else:
                    broker.on_unreachable(send, now)
                    again = True
        self._check(broker)
        if broker.drained(now):
            self.kill()
        else:
            self._alarm.set(broker.next_wake())

    def drain(self):
        if self.broker:
            self.broker.drain(self.world.now)
            self._alarm.set(self.world.now)

    def kill(self):
        if self.broker:
            self.broker = None
            for connection in self._connections.values():
                connection.cut()
            self.world.after(self.world.random.choice([0.001, 0.1, 0.4]), self.start)


class Line:
    """Dials one broker, and again whenever the connection ends."""

    def __init__(self, node, hub):
        self.node, self.hub, self.world = node, hub, hub.world
        self.connection = None
        self.unread = deque()

    def dial(self):
        if self.node.alive and not self.connection and not self.node.stopping:
            self.connection = self.hub.connect(self)
            if self.connection:
                self.node.on_dialed(self)
            else:
                self.world.after(REDIAL_S, self.dial)
            self.node.turn()

    def receive(self, connection, frames):
        if connection is self.connection:
            self.unread.append(frames)
            self.node.turn()

    def cut(self):
        if self.connection:
            self.connection.cut()

    def notice_cut(self, connection):
        if connection is self.connection:
            self.drop()

    def drop(self):
        self.forget()
        self.node.on_dropped(self)
        self.node.alarm.set(self.world.now)
        self.world.after(REDIAL_S, self.dial)

    def forget(self):
        self.cut()
        self.connection = None
        self.unread.clear()


class Peer:
    def __init__(self, hubs):
        self.world = hubs[0].world
        self.lines = [Line(self, hub) for hub in hubs]
        self.alarm = Alarm(self.world, self.turn)
        self._stalled_until = 0.0
        self.dial()

    def dial(self):
        self.alive, self.stopping = True, False
        for line in self.lines:
            self.world.after(0, line.dial)

    def stall(self, seconds):
        self._stalled_until = self.world.now + seconds

    @property
    def has_stalled(self):
        return self._stalled_until > 0

    def turn(self):
        if self.world.now < self._stalled_until:
            self.alarm.set(self._stalled_until)
        elif self.alive:
            for line in self.lines:
                while line.unread:
                    self.handle(line, line.unread.popleft())
            self.act(self.world.now)

    def cut(self):
        self.world.random.choice(self.lines).cut()

    def kill(self):
        self.alive = False
        for line in self.lines:
            line.forget()

    def hang_up(self):
        for line in self.lines:
            if line.connection:
                line.connection.close()
        self.kill()


class WorkerNode(Peer):
    def __init__(self, hubs, config):
        super().__init__(hubs)
        self._config = config
        self._run_s = self.world.random.choice([0.0002, 0.002, 0.008])
        self._row_s = self.world.random.choice([0, 0.0005])
        self._spent_s = 0.0
        self._boot()

    def _boot(self):
        self._running = None
        models = [
            Served(fake_model(partial(self._model, name), name, verdict, **self._config[name]))
            for name, verdict in MODELS.items()
        ]
        self.worker = Worker(self.world.random.randbytes(4).hex(), 1, "cpu", 1, models)
        for line in self.lines:
            line.welcome = None
        self.dial()

    def _model(self, name, feed):
        rows, config = len(feed["x"]), self._config[name]
        assert rows <= config.get("max_batch", math.inf), f"a run of {rows} rows, with {config}"
        assert rows in config.get("batch_sizes", [rows]), f"a run of {rows} rows, with {config}"
        self._spent_s += self._run_s + rows * self._row_s
        if POISON in feed["x"]:
            raise Crash
        return doubler(feed)

    def _clock(self):
        return self.world.now + self._spent_s

    def on_dialed(self, line):
        line.beat, line.account, line.dismissed = self.world.now, self.worker.open_account(), False

    def on_dropped(self, line):
        self.worker.close_account(line.account)
        line.welcome = None

    def kill(self):
        if self.alive:
            super().kill()
            self.world.after(self.world.random.choice([0.01, 0.1]), self._boot)

    def stop(self):
        if self.alive and not self.stopping:
            self.stopping = True
            for line in self.lines:
                if line.welcome:
                    line.connection.up(codec.encode(m.Goodbye()))
                elif line.connection:
                    line.drop()
            self.alarm.set(self.world.now)

    def act(self, now):
        if self._running and self._running[0] <= now:
            _, batch, ran = self._running
            self._running = None
            if not ran:
                self.world.seen["poisoned"] += 1
                self.kill()
                return
            self.worker.finish(batch, ran, now)
        if not self._running and (batch := self.worker.next_batch(now, hurry=self.stopping)):
            self._spent_s = 0.0
            self.world.seen["mixed batch"] += len({piece.account for piece in batch.pieces}) > 1
            try:
                ran = run(stage(batch, self._clock), self._clock)
            except Crash:
                ran = None
            self._running = (self._clock(), batch, ran)
        self.alarm.set(self._running[0] if self._running else self.worker.wake_at)
        for line in self.lines:
            if line.connection:
                self._send(line, now)
        serving = any(line.welcome and not line.dismissed for line in self.lines)
        if self.stopping and self.worker.idle and not self._running and not serving:
            self.hang_up()

    def handle(self, line, frames):
        message, payload = _TO_WORKER.decode(frames)
        match message:
            case m.Jobs():
                self.world.seen["trial"] += any(job.on_trial for job in message.jobs)
                self.worker.on_jobs(line.account, message, payload, self.world.now)
            case m.Recall():
                self.world.seen["recall"] += 1
                self.worker.on_recall(line.account, message)
            case m.Welcome():
                line.welcome = message
            case m.Goodbye():
                line.dismissed = True
            case m.Reset():
                self.world.seen["worker reset"] += 1
                line.drop()

    def _send(self, line, now):
        for frames in self.worker.outgoing(line.account):
            line.connection.up(frames)
        if line.welcome:
            if now >= line.beat + line.welcome.heartbeat_ms / 1000:
                line.beat = now
                line.connection.up(codec.encode(m.Heartbeat()))
            self.alarm.set(line.beat + line.welcome.heartbeat_ms / 1000)


class ClientNode(Peer):
    """Runs scripts: generators that yield a condition and a time, as the client's own operations do."""

    def __init__(self, hubs, name, patience_s):
        super().__init__(hubs)
        self.core = ClientCore(name, "the simulated broker", patience_s, self.world.now)
        for line in self.lines:
            line.session = self.core.add_broker()
        self.operations = Operations(self.core, lambda: self.world.now)
        self.scripts = {}

    def start(self, script):
        self.scripts[script] = (bool, self.world.now)
        self.alarm.set(self.world.now)

    def sleep(self, seconds):
        yield bool, self.world.now + seconds

    def on_dialed(self, line):
        line.connection.up(line.session.hello())

    def on_dropped(self, line):
        self.core.on_disconnected(line.session, self.world.now)

    def handle(self, line, frames):
        if not self.core.on_message(line.session, frames, self.world.now):
            self.world.seen["client reset"] += 1
            line.drop()

    def close(self):
        yield from self.operations.close(None)
        for line in self.lines:
            if line.session.welcome:
                line.connection.up(codec.encode(m.Goodbye()))
        self.hang_up()

    def act(self, now):
        core, moved = self.core, True
        while moved and self.alive:
            if now >= core.next_wake():
                core.on_time(now)
            for line in self.lines:
                while line.session.welcome and (line.session.control or line.session.with_unsent):
                    self.world.seen["move"] += any(getattr(said, "moved", 0) for said in line.session.control)
                    if frames := core.next_message(line.session, now):
                        line.connection.up(frames)
            moved = False
            for script, (ready, until) in list(self.scripts.items()):
                if self.alive and (until <= now or ready()):
                    moved = True
                    self.scripts[script] = next(script, None)
                    if not self.scripts[script]:
                        del self.scripts[script]
        if self.alive:
            self.alarm.set(min([core.next_wake(), *(until for _, until in self.scripts.values())]))
