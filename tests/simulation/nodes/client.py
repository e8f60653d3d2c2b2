"""A client's driver, simulated around the real `ClientCore`."""

from inferlane._core.operations import Operations
from inferlane._core.state import ClientCore
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.common import Goodbye
from inferlane_transport.arena import Arena
from tests.simulation.nodes.peer import Peer


class ClientNode(Peer):
    """Runs scripts: generators that yield a condition and a time, as the client's own operations do."""

    def __init__(self, hubs, name, patience_s, shared_bytes):
        super().__init__(hubs)
        self.core = ClientCore(name, "the simulated broker", patience_s, self.world.now)
        for dialer in self.dialers:
            dialer.state = self.core.add_broker("", Arena(shared_bytes, self.world.memory.create))
        self.operations = Operations(self.core, lambda: self.world.now)
        self.scripts = {}

    def start(self, script):
        self.scripts[script] = (bool, self.world.now)
        self.alarm.set(self.world.now)

    def validate(self):
        self.core.validate()

    def listens(self):
        """With no answer awaited, the driver is parked until its next request or heartbeat."""
        has_requests = self.core.pending
        self.world.seen["unattended stream"] += has_requests and not self.core.expecting
        return self.core.expecting or not has_requests

    def sleep(self, seconds):
        yield bool, self.world.now + seconds

    def on_dialed(self, dialer):
        dialer.connection.up(dialer.state.hello())

    def on_dropped(self, dialer):
        self.core.on_disconnected(dialer.state, self.world.now)

    def handle(self, dialer, parts):
        if not self.core.on_message(dialer.state, parts, self.world.now):
            self.world.seen["client reset"] += 1
            dialer.drop()

    def close(self, timeout_s=None):
        yield from self.operations.close(timeout_s)
        for dialer in self.dialers:
            for message in (*dialer.state.control, Goodbye()) if dialer.state.welcome else ():
                dialer.connection.up(codec.encode(message))
        self.hang_up()

    def act(self, now):
        core, moved = self.core, True
        while moved and self.alive:
            if now >= core.next_wake():
                core.on_time(now)
            for dialer in self.dialers:
                while dialer.state.welcome and (dialer.state.control or dialer.state.with_unsent):
                    self._note_next(dialer.state)
                    if parts := core.next_message(dialer.state, now):
                        dialer.connection.up(parts)
            moved = False
            for script, (ready, until) in list(self.scripts.items()):
                if self.alive and (until <= now or ready()):
                    moved = True
                    self.scripts[script] = next(script, None)
                    if not self.scripts[script]:
                        del self.scripts[script]
        if self.alive:
            self.alarm.set(min([core.next_wake(), *(until for _, until in self.scripts.values())]))

    def _note_next(self, broker):
        seen = self.world.seen
        if broker.control:
            seen["move"] += getattr(broker.control[0], "moved", False)
        elif not (stream := self.core.streams[next(iter(broker.with_unsent))]).opened:
            seen["rebuild"] += bool(stream.retained and stream.retained.snapshot)
            seen["restored state"] += bool(stream.state)
