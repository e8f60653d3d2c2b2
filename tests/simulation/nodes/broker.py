"""A broker's server loop, simulated around the real `Broker`."""

import math
from functools import partial

from inferlane_broker.broker import Broker
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.worker import Pulse
from tests.simulation.nodes.worker import WorkerNode
from tests.simulation.world import Alarm, Connection


class BrokerNode:
    def __init__(self, world, config, check):
        self.world, self.config = world, config
        self._check = check
        self._alarm = Alarm(world, self._turn)
        self._connections, self._pulses = {}, {}
        # Clients' messages that came during a rest.
        self._unread = []
        self.broker = None

    def start(self):
        config, name = self.config, self.world.random.randbytes(4).hex()
        self.broker = Broker(config.broker, config.models, self.world.now, config, name)
        self.broker.attach = self.world.memory.attach
        self._alarm.set(self.broker.next_wake())

    def connect(self, dialer):
        if not self.broker:
            return None
        handle = self.broker.on_worker if isinstance(dialer.node, WorkerNode) else self.broker.on_client
        peer = b"%d" % len(self._connections)

        def receive(connection, parts):
            is_client = self.broker and handle == self.broker.on_client
            if is_client and (self._unread or self.world.now < self.broker.resting.until):
                self.world.seen["rested"] += 1
                self._unread.append((connection.peer, parts))
                self._alarm.set(self.broker.resting.until)
            else:
                self._on_event(handle, connection.peer, parts)

        self._connections[peer] = Connection(self.world, peer, dialer, receive)
        return self._connections[peer]

    def configure(self, config):
        self.config = config
        if self.broker:
            self._on_event(self.broker.configure, config)

    def open_pulse(self, dialer):
        """It answers while its worker's process runs, even if the worker's loop does not."""
        self._pulses[peer := dialer.state.pulse.encode()] = (dialer, dialer.connection)
        self._echo(peer, codec.encode(Pulse(dialer.state.pulse)))

    def _echo(self, peer, parts):
        dialer, connection = self._pulses[peer]
        if connection.open and not dialer.node.is_frozen:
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
        while self._unread and now >= broker.resting.until:
            broker.on_client(*self._unread.pop(0), now)
            broker.validate()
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
                        and b"places" in send.parts[len(send.parts) > 1]
                    ):
                        connection.node.note_shared(send.parts)
                    connection.down(send.parts, on_read)
                    continue
                broker.on_unreachable(send, now)
                again = True
                if on_read:
                    on_read()
        if now >= broker.resting.begin_at:
            broker.resting.begin(now)
        broker.validate()
        self._check(broker)
        if broker.drained(now):
            self.kill()
        else:
            self._alarm.set(min(broker.next_wake(), broker.resting.until if self._unread else math.inf))

    def drain(self):
        if self.broker:
            self.broker.drain(self.world.now)
            self._alarm.set(self.world.now)

    def kill(self):
        if self.broker:
            self.broker, self._unread = None, []
            for connection in self._connections.values():
                connection.cut()
            self.world.after(self.world.random.choice([0.001, 0.1, 0.4]), self.start)
