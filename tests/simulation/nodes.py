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
        self._start()

    def _start(self):
        self.broker = Broker(self.config, MODELS, self.world.now)
        # The configuration counts in megabytes, which requests this small would never fill.
        self.broker.services.admission.max_bytes = self._max_bytes
        self._alarm.set(self.broker.next_wake())

    def connect(self, node):
        if not self.broker:
            return None
        handle = self.broker.on_worker if isinstance(node, WorkerNode) else self.broker.on_client
        peer = b"%d" % len(self._connections)
        self._connections[peer] = Connection(self.world, peer, node, partial(self._receive, handle))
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
            self.world.after(self.world.random.choice([0.001, 0.1, 0.4]), self._start)


class Peer:
    """Dials the broker, and again whenever the connection ends."""

    def __init__(self, hub):
        self.hub, self.world = hub, hub.world
        self.connection = None
        self.alive = True
        self.alarm = Alarm(self.world, self.turn)
        self._unread = deque()
        self._stalled_until = 0.0
        self.world.after(0, self.dial)

    def dial(self):
        if self.alive and not self.connection:
            self.connection = self.hub.connect(self)
            if self.connection:
                self.on_dialed()
            else:
                self.world.after(REDIAL_S, self.dial)
            self.turn()

    def stall(self, seconds):
        self._stalled_until = self.world.now + seconds

    @property
    def has_stalled(self):
        return self._stalled_until > 0

    def receive(self, connection, frames):
        if connection is self.connection:
            self._unread.append(frames)
            self.turn()

    def turn(self):
        if self.world.now < self._stalled_until:
            self.alarm.set(self._stalled_until)
        elif self.alive:
            while self._unread:
                self.handle(self._unread.popleft())
            self.act(self.world.now)

    def cut(self):
        if self.connection:
            self.connection.cut()

    def notice_cut(self, connection):
        if connection is self.connection:
            self.drop()

    def drop(self):
        self.cut()
        self.connection = None
        self._unread.clear()
        self.on_dropped()
        self.world.after(REDIAL_S, self.dial)

    def kill(self):
        self.cut()
        self.alive, self.connection = False, None
        self._unread.clear()

    def hang_up(self):
        if self.connection:
            self.connection.close()
        self.kill()


class WorkerNode(Peer):
    def __init__(self, hub, config):
        super().__init__(hub)
        self._config = config
        self._run_s = self.world.random.choice([0.0002, 0.002, 0.008])
        self._row_s = self.world.random.choice([0, 0.0005])
        self._spent_s = 0.0
        self._boot()

    def _boot(self):
        self.alive = True
        self._running, self._stopping = None, False
        self._models = [
            Served(fake_model(partial(self._model, name), name, verdict, **self._config[name]))
            for name, verdict in MODELS.items()
        ]
        self.on_dropped()
        self.world.after(0, self.dial)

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

    def on_dialed(self):
        self._beat = self.world.now

    def on_dropped(self):
        self.worker = Worker("worker", 1, "cpu", 1, self._models)
        self._welcome, self._dismissed = None, False

    def kill(self):
        if self.alive:
            super().kill()
            self.world.after(self.world.random.choice([0.01, 0.1]), self._boot)

    def stop(self):
        if self.connection and self._welcome:
            self._stopping = True
            self.connection.up(codec.encode(m.Goodbye()))

    def act(self, now):
        if self._running and self._running[0] <= now:
            _, worker, batch, ran = self._running
            self._running = None
            if not ran:
                self.world.seen["poisoned"] += 1
                self.kill()
                return
            worker.finish(batch, ran, now)
        if not self._running and (batch := self.worker.next_batch(now, hurry=self._stopping)):
            self._spent_s = 0.0
            try:
                ran = run(stage(batch, self._clock), self._clock)
            except Crash:
                ran = None
            self._running = (self._clock(), self.worker, batch, ran)
        self.alarm.set(self._running[0] if self._running else self.worker.wake_at)
        if self.connection:
            self._send(now)
        if (
            self._stopping
            and self.worker.idle
            and not self._running
            and (self._dismissed or not self._welcome)
        ):
            self.hang_up()

    def handle(self, frames):
        message, payload = _TO_WORKER.decode(frames)
        match message:
            case m.Jobs():
                self.worker.on_jobs(message, payload, self.world.now)
            case m.Recall():
                self.world.seen["recall"] += 1
                self.worker.on_recall(message)
            case m.Welcome():
                self._welcome = message
            case m.Goodbye():
                self._dismissed = True
            case m.Reset():
                self.world.seen["worker reset"] += 1
                self.drop()

    def _send(self, now):
        for frames in self.worker.outgoing():
            self.connection.up(frames)
        if self._welcome:
            if now >= self._beat + self._welcome.heartbeat_ms / 1000:
                self._beat = now
                self.connection.up(codec.encode(m.Heartbeat()))
            self.alarm.set(self._beat + self._welcome.heartbeat_ms / 1000)


class ClientNode(Peer):
    """Runs scripts: generators that yield a condition and a time, as the client's own operations do."""

    def __init__(self, hub, name, patience_s):
        super().__init__(hub)
        self.core = ClientCore(name, "the simulated broker", patience_s, self.world.now)
        self.operations = Operations(self.core, lambda: self.world.now)
        self.scripts = {}

    def start(self, script):
        self.scripts[script] = (bool, self.world.now)
        self.alarm.set(self.world.now)

    def sleep(self, seconds):
        yield bool, self.world.now + seconds

    def on_dialed(self):
        self.connection.up(self.core.hello())

    def on_dropped(self):
        self.core.on_disconnected()
        self.alarm.set(self.world.now)

    def handle(self, frames):
        if not self.core.on_message(frames, self.world.now):
            self.world.seen["client reset"] += 1
            self.drop()

    def close(self):
        yield from self.operations.close(None)
        if self.connection and self.core.welcome:
            self.connection.up(codec.encode(m.Goodbye()))
        self.hang_up()

    def act(self, now):
        core, moved = self.core, True
        while moved and self.alive:
            if now >= core.next_wake():
                core.on_time(now)
            while core.welcome and (core.control or core.with_unsent):
                if frames := core.next_message(now):
                    self.connection.up(frames)
            moved = False
            for script, (ready, until) in list(self.scripts.items()):
                if self.alive and (until <= now or ready()):
                    moved = True
                    self.scripts[script] = next(script, None)
                    if not self.scripts[script]:
                        del self.scripts[script]
        if self.alive:
            self.alarm.set(min([core.next_wake(), *(until for _, until in self.scripts.values())]))
