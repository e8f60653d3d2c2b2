"""What operators do to a running service: edits, reloads and new signatures."""

from tests.simulation.services import GUESTS, rearranged, with_guests
from tests.simulation.users import Caller, Consumer, Producer


class Operator:
    def __init__(self, scenario):
        self._scenario, self._world, self._random = scenario, scenario.world, scenario.world.changes
        self._base, self._has_guests = scenario.config, False
        # Each process takes an edit at its own time, but takes the edits in order.
        self._taken_at = {}

    def begin(self):
        choice, scenario = self._random.choice, self._scenario
        acts = [self._rearrange, self._reload, self._change_ports, self._hold_gil]
        if choice([False, True]):
            acts += [self._toggle_guests] * 4
            self._toggle_guests()
            self._world.after(choice([0, 0.03]), self._add_guest_user, choice(GUESTS))
            scenario.senders.append(self)
        for _ in range(choice([1, 2, 5])):
            self._world.after(0.005 + self._random.random() * choice([0.05, 0.3]), choice(acts))

    # It counts as a sender until it has added its own.
    done = False

    def _add_guest_user(self, model):
        scenario, self.done = self._scenario, True
        if self._random.random() < 0.3:
            scenario.senders.append(Caller(scenario, model))
            return
        scenario.senders.append(producer := Producer(scenario, self._random.choice([None, "guests"]), model))
        producer.begin()
        if producer.name:
            scenario.consumers.append(consumer := Consumer(scenario, producer))
            consumer.begin()

    def _edit(self):
        config = with_guests(self._base) if self._has_guests else self._base
        takers = [hub.configure for hub in self._scenario.hubs]
        for take in (*takers, *(worker.reload for worker in self._scenario.workers)):
            when = self._world.now + self._random.choice([0, 0.002, 0.02])
            self._taken_at[take] = max(when, self._taken_at.get(take, 0))
            self._world.at(self._taken_at[take], take, config)

    def _toggle_guests(self):
        self._has_guests = not self._has_guests
        self._world.seen["model added" if self._has_guests else "model removed"] += 1
        self._edit()
        if not self._has_guests:
            # A restarted broker cannot know that they have gone, and makes each request wait in vain.
            self._world.after(2, lambda: self._has_guests or self._toggle_guests())

    def _rearrange(self):
        self._world.seen["pipeline changed"] += bool(self._base.pipelines)
        self._base = rearranged(self._base)
        self._edit()

    def _reload(self):
        self._random.choice(self._scenario.workers).reload()

    def _change_ports(self):
        """Some or all of the workers, one after another."""
        workers, model = self._scenario.workers, self._random.choice(["batched", "single", "wide"])
        for worker in workers[: self._random.randint(1, len(workers))]:
            self._world.after(self._random.choice([0, 0.01]), worker.reload, None, model)

    def _hold_gil(self):
        """For longer than a worker may be silent. No request may fail for it."""
        self._world.seen["GIL held"] += 1
        self._random.choice(self._scenario.workers).hold_gil(self._random.choice([0.3, 0.9]))
