"""The loops around the real classes: what the server, the worker's threads and the links do with sockets."""

import math
from collections import deque
from functools import partial

from inferlane._core.operations import Operations
from inferlane._core.state import ClientCore
from inferlane_broker.broker import Broker
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.common import Goodbye, Heartbeat, Reset, Shared, Welcome
from inferlane_schemas.wire.sizes import tensor_bytes
from inferlane_schemas.wire.worker import Jobs, Pulse, Recall, Standby
from inferlane_transport import shared_memory
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from inferlane_worker.worker import Worker
from tests.simulation.services import POISON, served_by
from tests.simulation.world import Alarm, Connection

REDIAL_S = 0.05
_TO_WORKER = codec.to_worker()


class Crash(Exception):
    pass


class BrokerNode:
    def __init__(self, world, config, check):
        self.world, self.config = world, config
        self._check = check
        self._alarm = Alarm(world, self._turn)
        self._connections, self._pulses = {}, {}
        self.broker = None

    def start(self):
        config, name = self.config, self.world.random.randbytes(4).hex()
        self.broker = Broker(config.broker, config.models, self.world.now, config, name)
        self._alarm.set(self.broker.next_wake())

    def connect(self, line):
        if not self.broker:
            return None
        handle = self.broker.on_worker if isinstance(line.node, WorkerNode) else self.broker.on_client
        peer = b"%d" % len(self._connections)

        def receive(connection, parts):
            self._on_event(handle, connection.peer, parts)

        self._connections[peer] = Connection(self.world, peer, line, receive)
        return self._connections[peer]

    def configure(self, config):
        self.config = config
        if self.broker:
            self._on_event(self.broker.configure, config)

    def open_pulse(self, line):
        """It answers while its worker's process runs, even if the worker's loop does not."""
        self._pulses[peer := line.state.pulse.encode()] = (line, line.connection)
        self._echo(peer, codec.encode(Pulse(line.state.pulse)))

    def _echo(self, peer, parts):
        line, connection = self._pulses[peer]
        if connection.open and not line.node.is_frozen:
            self.world.after(self.world.latency_s, self._on_event, self.broker.on_worker, peer, parts)

    def _on_event(self, handle, *arguments):
        if handle.__self__ is self.broker:
            handle(*arguments, self.world.now)
            self.broker.validate()
            self._alarm.set(self.world.now + self.world.random.random() * 0.0003)

    def _turn(self):
        if not (broker := self.broker):
            return
        now, again = self.world.now, True
        while again:
            again = False
            for send in broker.step(now):
                if send.peer in self._pulses:
                    self._echo(send.peer, send.parts)
                    continue
                on_read = None
                if send.receipt:
                    on_read = partial(
                        self.world.after, 0, self._on_event, broker.on_sent, send.peer, send.receipt
                    )
                if (connection := self._connections[send.peer]).open:
                    if (
                        connection.node.connection is connection
                        and send.to_worker
                        and b"offsets" in send.parts[1]
                    ):
                        connection.node.note_shared(send.parts)
                    connection.down(send.parts, on_read)
                    continue
                broker.on_unreachable(send, now)
                again = True
                if on_read:
                    on_read()
        broker.validate()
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
        # For each job in shared memory: a view of each tensor, and its bytes when the broker sent the job.
        self.shared = {}

    def dial(self):
        if self.node.alive and not self.connection and not self.node.stopping:
            self.connection = self.hub.connect(self)
            if self.connection:
                self.node.on_dialed(self)
            else:
                self.world.after(REDIAL_S, self.dial)
            self.node.turn()

    def receive(self, parts, on_read):
        self.unread.append((parts, on_read))
        self.node.turn()

    def note_shared(self, parts):
        for job in _TO_WORKER.decode(parts)[0].jobs:
            if job.segment:
                segment, places = (
                    shared_memory.attach(job.segment),
                    zip(job.offsets, job.tensors, strict=True),
                )
                views = [segment.read(offset, tensor_bytes(spec)) for offset, spec in places if offset]
                self.shared[job.id] = [(view, bytes(view)) for view in views]

    def read(self):
        parts, on_read = self.unread.popleft()
        if on_read:
            on_read()
        return parts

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
        self.connection, self.shared = None, {}
        while self.unread:
            self.read()


class Peer:
    def __init__(self, hubs):
        self.world = hubs[0].world
        self.lines = [Line(self, hub) for hub in hubs]
        self.alarm = Alarm(self.world, self.turn)
        self._stalled_until = self._frozen_until = 0.0
        self.dial()

    def dial(self):
        self.alive, self.stopping = True, False
        for line in self.lines:
            self.world.after(0, line.dial)

    def stall(self, seconds):
        self._frozen_until = self.world.now + seconds
        self.hold_gil(seconds)

    def hold_gil(self, seconds):
        self._stalled_until = max(self._stalled_until, self.world.now + seconds)

    @property
    def is_frozen(self):
        return self.world.now < self._frozen_until

    @property
    def is_stalled(self):
        return self.world.now < self._stalled_until

    @property
    def has_stalled(self):
        return self._stalled_until > 0

    def turn(self):
        if self.is_stalled:
            self.alarm.set(self._stalled_until)
        elif self.alive:
            for line in self.lines:
                while line.unread:
                    self.handle(line, line.read())
                    self.validate()
            self.act(self.world.now)
            self.validate()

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
    def __init__(self, hubs, batching, hangs):
        """With `hangs`, poison makes a run last for ever instead of ending the process."""
        super().__init__(hubs)
        self._config, self._batching, self._hangs = hubs[0].config, batching, hangs
        self._shares_memory = self.world.random.random() < 0.8
        self._run_s = self.world.random.choice([0.0002, 0.002, 0.008, 0.025])
        self._row_s = self.world.random.choice([0, 0.0005])
        self._spent_s = 0.0
        self._other_ports = set()
        self._boot()

    def _boot(self):
        # Each run under way, with the time of its end.
        self._running, self._unacted = {}, False
        self.worker = Worker(self.world.random.randbytes(4).hex(), 1, "cpu", 1, self._served().values())
        for line in self.lines:
            line.welcome = None
        self.dial()

    def _served(self):
        served = served_by(self._config, self._batching, self._before_run, self._other_ports)
        return {each.model.name: each for each in served}

    def reload(self, config=None, flip_ports_of=None):
        """Serve new versions of all in the configuration, and nothing else."""
        self._config = config or self._config
        self._other_ports ^= {flip_ports_of}
        served = self._served()
        for name in self.worker.models.keys() - served.keys():
            self.worker.withdraw(name)
        for each in served.values():
            self.worker.serve(each)
        self.alarm.set(self.world.now)

    def validate(self):
        self.worker.validate()
        waits = self._running or self.worker.wake_at < math.inf
        assert self.worker.idle or waits or self._unacted or not self.alive, (
            "a worker idles with work in hand"
        )

    def _before_run(self, x, config):
        rows = len(x)
        assert rows <= config.get("max_batch", math.inf), f"a run of {rows} rows, with {config}"
        assert rows in config.get("batch_sizes", [rows]), f"a run of {rows} rows, with {config}"
        self._spent_s += self._run_s + rows * self._row_s
        if POISON in x:
            raise Crash

    def _clock(self):
        return self.world.now + self._spent_s

    def on_dialed(self, line):
        line.state = self.worker.add_broker(self.world.changes.randbytes(4).hex())
        line.beat, line.dismissed = self.world.now, False
        line.hub.open_pulse(line)

    def on_dropped(self, line):
        self.worker.remove_broker(line.state)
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
                    line.connection.up(codec.encode(Goodbye()))
                elif line.connection:
                    line.drop()
            self.alarm.set(self.world.now)

    def act(self, now):
        self._unacted = False
        for batch, (ends, ran) in list(self._running.items()):
            if ends <= now:
                del self._running[batch]
                if not ran:
                    self.world.seen["poisoned"] += 1
                    self.kill()
                    return
                self._check_memory(batch)
                self.worker.finish(batch, ran, now)
        if self.worker.watch_runs(now):
            self.world.seen.update(["poisoned", "hung"])
            self._running = {b: end for b, end in self._running.items() if not self.worker.is_abandoned(b)}
            # Its supervisor replaces it.
            self.world.after(self.world.changes.choice([0.001, 0.05]), self._stop_if_still, self.worker)
        while batch := self.worker.next_batch(now, hurry=self.stopping):
            self._begin(batch, now)
        ends = (min(ends, now + 0.1) for ends, _ in self._running.values())
        self.alarm.set(min([self.worker.wake_at, *ends]))
        for line in self.lines:
            if line.connection:
                self._send(line, now)
        serving = any(line.welcome and not line.dismissed for line in self.lines)
        if self.stopping and self.worker.idle and not self._running and not serving:
            self.hang_up()

    def _stop_if_still(self, worker):
        if worker is self.worker:
            self.stop()

    def _begin(self, batch, now):
        self.world.seen["run beside"] += bool(self._running)
        self.world.seen["mixed batch"] += len({piece.broker for piece in batch.pieces}) > 1
        self._spent_s = 0.0
        self._check_memory(batch)
        self.worker.begin(batch, now)
        try:
            ran = run(assemble(batch, self._clock), self._clock)
        except Crash:
            ran = None
        self._spent_s = self._spent_s or self._run_s
        self._running[batch] = (math.inf if self._hangs and not ran else self._clock(), ran)

    def _check_memory(self, batch):
        for line in self.lines:
            for piece in batch.pieces if line.shared else ():
                for view, sent in line.shared.get(piece.job, ()) if piece.broker is line.state else ():
                    assert view == sent, "a worker reads another request's values from a slot that was reused"

    def handle(self, line, parts):
        self._unacted = True
        message, payload = _TO_WORKER.decode(parts)
        match message:
            case Jobs():
                self.world.seen["trial"] += any(job.on_trial for job in message.jobs)
                self.world.seen["shared job"] += any(job.segment for job in message.jobs)
                self.worker.on_jobs(line.state, message, payload, self.world.now)
            case Recall():
                self.world.seen["recall"] += 1
                self.worker.on_recall(line.state, message)
            case Welcome():
                line.welcome = message
                line.connection.up(codec.encode(Shared(self._shares_memory)))
            case Standby():
                self.world.seen["standby"] += 1
            case Goodbye():
                line.dismissed = True
            case Reset():
                self.world.seen["worker reset"] += 1
                line.drop()

    def _send(self, line, now):
        for parts in self.worker.outgoing(line.state):
            line.connection.up(parts)
        if line.welcome:
            if now >= line.beat + line.welcome.heartbeat_ms / 1000:
                line.beat = now
                line.connection.up(codec.encode(Heartbeat()))
            self.alarm.set(line.beat + line.welcome.heartbeat_ms / 1000)


class ClientNode(Peer):
    """Runs scripts: generators that yield a condition and a time, as the client's own operations do."""

    def __init__(self, hubs, name, patience_s, shared_bytes):
        super().__init__(hubs)
        self.core = ClientCore(name, "the simulated broker", patience_s, self.world.now, shared_bytes)
        for line in self.lines:
            line.state = self.core.add_broker()
        self.operations = Operations(self.core, lambda: self.world.now)
        self.scripts = {}

    def start(self, script):
        self.scripts[script] = (bool, self.world.now)
        self.alarm.set(self.world.now)

    def validate(self):
        self.core.validate()

    def sleep(self, seconds):
        yield bool, self.world.now + seconds

    def on_dialed(self, line):
        line.connection.up(line.state.hello())

    def on_dropped(self, line):
        self.core.on_disconnected(line.state, self.world.now)

    def handle(self, line, parts):
        if not self.core.on_message(line.state, parts, self.world.now):
            self.world.seen["client reset"] += 1
            line.drop()

    def close(self, timeout_s=None):
        yield from self.operations.close(timeout_s)
        for line in self.lines:
            for message in (*line.state.control, Goodbye()) if line.state.welcome else ():
                line.connection.up(codec.encode(message))
        self.hang_up()

    def act(self, now):
        core, moved = self.core, True
        while moved and self.alive:
            if now >= core.next_wake():
                core.on_time(now)
            for line in self.lines:
                while line.state.welcome and (line.state.control or line.state.with_unsent):
                    for said in line.state.control[:1]:
                        self.world.seen["move"] += getattr(said, "moved", False)
                        self.world.seen["rebuild"] += bool(getattr(said, "snapshot", b""))
                    if parts := core.next_message(line.state, now):
                        line.connection.up(parts)
            moved = False
            for script, (ready, until) in list(self.scripts.items()):
                if self.alive and (until <= now or ready()):
                    moved = True
                    self.scripts[script] = next(script, None)
                    if not self.scripts[script]:
                        del self.scripts[script]
        if self.alive:
            self.alarm.set(min([core.next_wake(), *(until for _, until in self.scripts.values())]))
