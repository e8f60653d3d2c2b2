"""What simulated clients and workers share: their connections to brokers, and the faults that befall them."""

from collections import deque

from inferlane_schemas.wire import codec
from inferlane_schemas.wire.sizes import tensor_bytes
from tests.simulation.world import Alarm

REDIAL_S = 0.05
TO_WORKER = codec.to_worker()


class Dialer:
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
                self.world.after(self.node.redial_s, self.dial)
            self.node.turn()

    def receive(self, parts, on_read):
        self.unread.append((parts, on_read))
        if not self.world.reads_late or self.node.listens():
            self.node.turn()

    def note_shared(self, parts):
        for job in TO_WORKER.decode(parts)[0].jobs:
            if job.places:
                attach, places = self.world.memory.attach, zip(job.places, job.tensors, strict=True)
                views = [attach(at.segment).read(at.offset, tensor_bytes(spec)) for at, spec in places if at]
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
    redial_s = REDIAL_S

    def __init__(self, hubs):
        self.world = hubs[0].world
        self.dialers = [Dialer(self, hub) for hub in hubs]
        self.alarm = Alarm(self.world, self.turn)
        self._stalled_until = self._frozen_until = 0.0
        self.dial()

    def dial(self):
        self.alive, self.stopping = True, False
        for dialer in self.dialers:
            self.world.after(0, dialer.dial)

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
            for dialer in self.dialers:
                while dialer.unread:
                    self.handle(dialer, dialer.read())
                    self.validate()
            self.act(self.world.now)
            self.validate()

    def cut(self):
        self.world.random.choice(self.dialers).cut()

    def kill(self):
        self.alive = False
        for dialer in self.dialers:
            dialer.forget()

    def hang_up(self):
        for dialer in self.dialers:
            if dialer.connection:
                dialer.connection.close()
        self.kill()
