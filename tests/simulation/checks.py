"""What must hold: of each outcome, of the broker at every turn, and of everything once all is over."""

import math
from dataclasses import dataclass

import numpy as np

from inferlane_broker.scheduling.task import State
from inferlane_broker.scheduling.worker_choice import candidates
from inferlane_schemas import errors

# Requests whose deadlines lie this close may share a run, and so its deadline.
_SAME_DEADLINE_S = 0.0011
_ENDS_AS = {
    "good": None,
    "skip": None,
    "upstream": errors.UPSTREAM,
    "failing": errors.MODEL_FAILED,
    "failing late": errors.MODEL_FAILED,
    "invalid": errors.INVALID_INPUT,
    "poison": errors.WORKER_LOST,
}


@dataclass
class Request:
    fate: str
    x: np.ndarray | None = None
    deadline: float = math.inf
    meta: object = None
    key: int | None = None
    timestamp: float | None = None
    end_segment: bool = False


def check_outcome(world, request, result, excused):
    """The result is an error that some event of this simulation explains. Returns True for an answer."""
    error = result.error
    code = error and error.code
    world.seen[code or "ok"] += 1
    assert result.meta == request.meta, f"{result} has the metadata {result.meta} of another request"
    if code == _ENDS_AS[request.fate]:
        assert request.fate == "good" or not result.outputs, f"{result} has outputs for {request}"
        return request.fate == "good"
    if code == errors.DEADLINE_EXCEEDED:
        assert world.now >= request.deadline - _SAME_DEADLINE_S, f"{result} came early for {request}"
    elif code == errors.WORKER_LOST:
        # Two of the deaths came while it ran alone. Another broker's poison can cause the first of those.
        assert world.seen["worker fault"] >= 2 - bool(world.seen["final retry"]), (
            f"{result} blames the innocent {request}"
        )
    else:
        assert code in excused, f"{result} does not fit {request}"
    return False


def check_value(result, expected):
    outputs = result.outputs
    assert list(outputs) == ["y"] and np.array_equal(outputs["y"], expected), (
        f"a wrong answer: {result} holds {outputs}, not {expected}"
    )


def check_broker(scenario, broker):
    seen = scenario.world.seen
    seen["pause"] += bool(broker.admission.paused)
    seen["parked"] += bool(broker.tracker.backpressure.parked)
    seen["awaited turn"] += any(each.waiting_for_turn for each in broker.pipelines.by_name.values())
    seen["held place"] += bool(broker.connections.held)
    jobs = (job for worker in broker.dispatcher.workers.values() for job in worker.dispatched_jobs.values())
    seen["merged job"] += any(job.subtasks[0].flow is not job.subtasks[-1].flow for job in jobs)
    chains = broker.catalog.chains.keys()
    replicas = (each.replicas.get(name) for name in chains for each in broker.dispatcher.workers.values())
    seen["chain refused"] += any(replica and replica.standby for replica in replicas)
    assert not broker.malformed, "the broker found fault with a message from the real client or worker"
    if broker.admission.total.bytes:
        _check_bounds(scenario, broker)
        _check_progress(seen, broker)


def _check_bounds(scenario, broker):
    admission, streams = broker.admission, broker.connections.streams()
    # An empty broker takes a run of any size. Errors pass a full one, a few for each stream, and so do the
    # requests that a window or a join waits for.
    room = max(admission.max_requests, scenario.run_packages)
    inlets = sum(
        stream.usage.requests for stream in streams if stream.opening.model in broker.pipelines.inlets
    )
    assert broker.counts.pending <= room + inlets, "more requests are pending than the limit allows"
    assert admission.total.requests <= room + inlets + len(streams) * max(16, scenario.run_packages)
    logged = sum(len(named._log) for named in broker.named_streams.by_name.values())
    overshoot = scenario.overshoot_bytes(admission.total.requests, logged)
    allowed = admission.max_bytes + admission.spare_bytes + overshoot
    # A result that has left its stream is charged for its producer, two consumers and the log, yet held once.
    held = (
        admission.total.bytes - (admission.total.unread - sum(each.usage.unread for each in streams)) * 3 // 4
    )
    # One result may pass the limit. Its rows are expected to be the widest seen: 3 values in place of 2.
    promised = admission.max_bytes + admission.spare_bytes + scenario.result_bytes * 3 // 2 + 1000
    assert admission.total.reserved <= promised, (
        f"the broker expects {admission.total}, past its {promised} bytes"
    )
    assert held <= allowed, f"the broker holds {admission.total}, past its {allowed} bytes"


def _check_progress(seen, broker):
    """No worker idles while work that it could take waits."""
    for model in broker.catalog.entries.values():
        assert not (model.pipeline and model.pipeline.is_idling()), f"pipeline {model.name} idles"
        for task in model.waiting():
            seen["pinned"] += task.state is State.PINNED
            if task.state is State.SUSPECT or task.flow.running >= task.flow.max_running:
                continue
            if task in model.lingering.tasks:
                seen["lingered"] += 1
                assert task.flow.is_live and broker.next_wake() <= task.arrived + 0.034, (
                    "it may not linger so"
                )
                continue
            for replica in candidates(model, task):
                assert replica.rows or replica.is_closed, f"a worker idles by {model.name}"
    backpressure = broker.tracker.backpressure
    for reader in list(backpressure.parked):
        if task := backpressure.first_parked(reader):
            result_bytes = broker.catalog.entries[task.flow.model].result_bytes(task)
            assert not backpressure.room_in_turn(task, result_bytes), (
                "a task stays parked although it has room"
            )


def leftovers(broker, workers):
    """Whatever is still counted or held, by name."""
    connections, named_streams, total = broker.connections, broker.named_streams, broker.admission.total
    models, known = broker.catalog.entries.values(), broker.dispatcher.workers.values()
    replicas = [replica for model in models for replica in model.replicas]
    joins = [inlet.join for inlet in broker.pipelines.inlets.values() if inlet.join]
    counts = {
        "pending": broker.counts.pending,
        "admitted requests": total.requests,
        "admitted bytes": total.bytes or total.results or total.reserved or total.unread,
        "paused streams": len(broker.admission.paused),
        "parked streams": len(broker.tracker.backpressure.parked),
        "connections": len(connections.by_peer),
        "open streams": connections.open_count,
        "echoes": len(named_streams.echoes),
        "claims": len(connections.claims),
        "writers": len(named_streams.writers),
        "subscriptions": sum(len(named.subscriptions) for named in named_streams.by_name.values()),
        "queues": any(model.queue.requests or model.queue.bytes or model.queue.flows for model in models),
        "suspects": sum(len(model.suspects) for model in models),
        "traversals": sum(len(pipeline.traversals) for pipeline in broker.pipelines.by_name.values()),
        "joins": sum(len(join.groups) + len(join.retained.parties) for join in joins),
        "deadlines": broker.tracker.next_deadline() < math.inf,
        "credit in use": any(replica.rows or replica.bytes for replica in replicas),
        "held jobs": sum(len(worker.dispatched_jobs) for worker in known),
        "reserved workers": sum(replica.is_closed for replica in replicas),
        "unfinished fan-outs": broker.pipelines.slices.unfinished,
        "busy workers": sum(not node.worker.idle for node in workers),
        "lent results": sum(
            len(d.state.lender.arena.leases) for node in workers for d in node.dialers if d.welcome
        ),
        "missing workers": len(workers) - len(known),
    }
    return {name: count for name, count in counts.items() if count}


def check_stream_is_empty(stream):
    held = (stream.pending, stream.in_flight, stream.bytes, len(stream.runs))
    assert held == (0, 0, 0, 0), f"a closed stream counts {held} as pending, in flight, bytes and runs"
