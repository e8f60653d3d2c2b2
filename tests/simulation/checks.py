"""What must hold: of each outcome, of the broker at every turn, and of everything once all is over."""

import math
from dataclasses import dataclass

import numpy as np

from inferlane_schemas import errors
from tests.support.broker_rig import assert_counts_add_up
from tests.support.fake_models import answer_to

# Requests whose deadlines lie this close may share a run, and so its deadline.
_SAME_DEADLINE_S = 0.0011
_ENDS_AS = {
    "good": None,
    "skip": None,
    "upstream": errors.UPSTREAM,
    "failing": errors.MODEL_FAILED,
    "invalid": errors.INVALID_INPUT,
    "poison": errors.WORKER_LOST,
}


@dataclass
class Request:
    fate: str
    x: np.ndarray | None = None
    deadline: float = math.inf
    meta: object = None


def check_outcome(world, request, result, excused):
    """The result is the request's own, or an error that something in this run accounts for."""
    error = result.error
    code = error and error.code
    world.seen[code or "ok"] += 1
    assert result.meta == request.meta, f"{result} has the metadata {result.meta} of another request"
    if code == _ENDS_AS[request.fate]:
        outputs = {name: array.tolist() for name, array in result.outputs.items()}
        expected = {"y": answer_to(request.x).tolist()} if request.fate == "good" else {}
        assert outputs == expected, f"{result} holds {outputs}, not {expected}"
    elif code == errors.DEADLINE_EXCEEDED:
        assert world.now >= request.deadline - _SAME_DEADLINE_S, f"{result} came early for {request}"
    elif code == errors.WORKER_LOST:
        # Of the three deaths, a poisonous neighbour can cause the first. Another broker's can cause two.
        assert world.seen["worker fault"] >= 2 - bool(world.seen["trial"]), (
            f"{result} blames the innocent {request}"
        )
    else:
        assert code in excused, f"{result} does not fit {request}"


def check_broker(broker, largest_run, lossless):
    services, config = broker.services, broker.config
    assert_counts_add_up(broker)
    assert not broker.malformed, "the broker found fault with a message from the real client or worker"
    # An empty broker takes a run of any size.
    room = max(config.max_queue_requests, largest_run)
    assert 0 <= services.pending <= room
    # A run's bytes are rounded up to a whole number for each request.
    queued_bytes = sum(model.queue.bytes for model in broker.catalog.entries.values())
    assert queued_bytes <= services.admission.max_bytes + largest_run
    # Errors pass a full broker, a few for each stream, and then wait their turn.
    streams = sum(len(s.streams) for s in broker.sessions.by_peer.values()) + len(broker.sessions.writers)
    assert services.pending <= services.admission.total.requests <= room + streams * max(16, largest_run)
    for topic in broker.sessions.topics.values():
        assert topic._results <= config.replay_results or topic.name in lossless, "a replay buffer overflows"


def leftovers(broker, workers):
    """Whatever is still counted or held, by name."""
    services, sessions = broker.services, broker.sessions
    models, known = broker.catalog.entries.values(), broker.dispatcher.workers.values()
    slots = [slot for model in models for slot in model.slots]
    counts = {
        "pending": services.pending,
        "admitted requests": services.admission.total.requests,
        "admitted bytes": services.admission.total.bytes,
        "busy streams": services.admission._busy_streams,
        "paused streams": len(services.paused),
        "sessions": len(sessions.by_peer),
        "open streams": sessions._open,
        "echoes": len(sessions.echoes),
        "claims": len(sessions.claims),
        "writers": len(sessions.writers),
        "subscriptions": sum(len(topic.subscriptions) for topic in sessions.topics.values()),
        "queues": any(model.queue.requests or model.queue.bytes or model.queue.flows for model in models),
        "suspects": sum(len(model.suspects) for model in models),
        "deadlines": broker.dispatcher.next_deadline() < math.inf,
        "credit in use": any(slot.rows or slot.bytes for slot in slots),
        "held jobs": sum(len(worker.holdings) for worker in known),
        "reserved workers": sum(worker.reserved for worker in known),
        "busy workers": sum(not node.worker.idle for node in workers),
        "missing workers": len(workers) - len(known),
    }
    return {name: count for name, count in counts.items() if count}


def check_channel_is_empty(channel):
    held = (channel.pending, channel.in_flight, channel.bytes, len(channel.entries))
    assert held == (0, 0, 0, 0), f"a closed stream counts {held} as pending, in flight, bytes and runs"
