"""Large tensors through shared memory, whoever dies, stalls, runs out of room or asks for another's."""

import os
import re
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec.structs import asdict

from inferlane import Frame
from inferlane_transport import shared_memory
from tests.support.graphs import parse, save
from tests.support.images import noise
from tests.support.models import configure, echo
from tests.support.pipeline_rig import pipeline, step
from tests.support.rig import Rig, request
from tests.support.service import broker, codes, fails, frozen, script, serve, until, worker
from tests.support.wire import peer

pytestmark = pytest.mark.skipif(not shared_memory.SUPPORTED, reason="shared memory needs Linux")

BYTES = 256 << 10
# `x` carries the rig's orders. A held run reads `big` only after its release.
PUPPET = parse(
    """(float[N,3] x, uint8[N,M] big) => (float[N,3] y, uint8[N,M] copy) {
        y = Identity(x) copy = Identity(big) }"""
)
MODELS = {"puppet": PUPPET, "bytes": echo("uint8"), "pixels": echo("uint8", "[N,H,W,3]")}


def feed(seed, x=None):
    return {"x": request() if x is None else x, "big": noise(1, BYTES, seed=seed)}


def assert_own(outputs, seed):
    assert np.array_equal(outputs["copy"], noise(1, BYTES, seed=seed))


def assert_all_own(results, count):
    results = list(results)
    assert codes(results) == ["ok"] * count
    for seed, result in enumerate(results):
        assert_own(result.outputs, seed)


def mapped(pid="self", least_bytes=0):
    """The inodes of the segments that a process has mapped."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    found = re.findall(r"^(\w+)-(\w+) .* (\d+)\s+/memfd:inferlane", maps, re.MULTILINE)
    return {int(inode) for start, end, inode in found if int(end, 16) - int(start, 16) >= least_bytes}


def share(client):
    """Have the client's memory accepted, and return its inode."""
    before = mapped()
    client.wait_ready("puppet", 90)
    assert_own(client.infer("puppet", feed(0)), 0)
    (inode,) = mapped() - before
    return inode


def is_read_by(pid, inode, client):
    """A worker maps a client's memory only for a job that lies in it."""
    assert_own(client.infer("puppet", feed(1)), 1)
    return inode in mapped(pid)


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("shared"))
    with rig.serve(MODELS, worker_timeout_s=15, client_timeout_s=60) as service:
        (pid,) = service.worker_pids()
        yield rig, service, pid


def test_the_worker_reads_tensors_and_frames_where_the_client_put_them(steady):
    _, service, pid = steady
    pixels = noise(480, 640, 3)
    for model, value, expected in (
        ("bytes", *[noise(1, BYTES)] * 2),
        ("pixels", Frame.rgb(pixels), pixels[None]),
    ):
        with service.client() as client:
            inode = share(client)
            until(lambda: inode not in mapped(pid))  # noqa: B023
            assert np.array_equal(client.infer(model, value)["y"], expected)
            assert inode in mapped(pid)


@pytest.mark.parametrize(("megabytes", "size"), [(0, BYTES), (0.125, BYTES), (64, 1000)])
def test_no_memory_is_reserved_for_what_would_not_use_it(steady, megabytes, size):
    before = mapped()
    with steady[1].client(shared_memory_mb=megabytes) as client:
        client.wait_ready("bytes")
        assert np.array_equal(client.infer("bytes", noise(1, size))["y"], noise(1, size))
        assert mapped() <= before


def test_a_stream_reuses_a_few_slots_and_its_caller_one_array(steady):
    _, service, pid = steady
    with service.client(shared_memory_mb=1) as client:
        inode, big = share(client), np.empty((1, BYTES), np.uint8)
        with client.stream("puppet") as stream:
            for seed in range(40):
                big[:] = noise(1, BYTES, seed=seed)
                stream.send({"x": request(), "big": big})
        assert_all_own(stream.results(), 40)
        assert is_read_by(pid, inode, client)


def test_sockets_take_over_when_the_space_is_full(steady):
    rig, service, pid = steady
    with service.client(shared_memory_mb=1) as client:
        inode = share(client)
        with rig.blocker() as held:
            futures = [client.submit("puppet", feed(0, held))]
            rig.runner_of(held)
            futures += (client.submit("puppet", feed(seed)) for seed in range(1, 12))
            until(lambda: service.metric("inferlane_pending_requests") == 12)
            assert inode in mapped(pid)
        for seed, future in enumerate(futures):
            assert_own(future.result(), seed)


def test_sockets_are_used_when_the_system_gives_no_memory(steady):
    source = """
        import resource, sys, numpy as np, inferlane
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with inferlane.Client(sys.argv[1]) as client:
            client.wait_ready("bytes")
            sums = [int(client.infer("bytes", np.full((1, 1 << 18), n, np.uint8))["y"].sum()) for n in (1, 2)]
            print(sums, "memfd:inferlane" in open("/proc/self/maps").read())
    """
    with script(source, steady[1].endpoint) as producer:
        assert (producer.wait(), producer.log) == (0, f"{[BYTES, 2 * BYTES]} False\n")


def test_a_killed_producer_s_requests_are_answered_and_then_nothing_is_left(steady):
    rig, service, pid = steady
    source = """
        import json, sys, numpy as np, inferlane
        client = inferlane.Client(sys.argv[1])
        client.wait_ready("puppet")
        client.infer("bytes", np.zeros((1, 1 << 18), np.uint8))
        stream = client.stream("puppet", "doomed", results=False)
        for seed in range(6):
            x = np.float32(json.loads(sys.argv[2]) if seed == 0 else [[0, 0, 0]])
            stream.send({"x": x, "big": np.random.default_rng(seed).integers(0, 256, (1, 1 << 18), np.uint8)})
        sys.stdin.read()
    """
    with service.client() as consumer:
        subscription = consumer.subscribe("doomed", timeout_s=60)
        with rig.blocker() as held, script(source, service.endpoint, held.tolist()) as producer:
            rig.runner_of(held)
            until(lambda: service.metric("inferlane_pending_requests") == 6)
            (inode,) = mapped(producer.pid)
            assert inode in mapped(pid) and inode in mapped(service.pid)
            producer.stop(signal.SIGKILL)
        assert_all_own([next(subscription) for _ in range(6)], 6)
    until(lambda: inode not in mapped(pid) | mapped(service.pid), 90)


def test_a_closed_client_leaves_nothing_behind(steady):
    _, service, pid = steady
    with service.client() as client:
        inode = share(client)
        assert is_read_by(pid, inode, client)
    until(lambda: inode not in mapped(pid) | mapped(service.pid))
    until(lambda: inode not in mapped(), 5)


def test_no_answer_comes_from_a_slot_that_was_reused_after_a_deadline(steady):
    rig, service, pid = steady
    with service.client(shared_memory_mb=BYTES / 2**20) as client:
        inode = share(client)
        subscription = client.subscribe("late", timeout_s=60)
        with rig.blocker() as held, client.stream("puppet", "late") as stream:
            stream.send(feed(100, held), deadline_ms=1000)
            rig.runner_of(held)
            assert inode in mapped(pid)
            assert codes([next(stream.results()), next(subscription)]) == ["deadline_exceeded"] * 2
            stream.send(feed(0))
            until(lambda: service.metric("inferlane_pending_requests") == 1)
        assert_all_own(stream.results(), 1)
        assert_all_own(subscription, 1)


def test_no_answer_comes_from_a_slot_that_was_reused_after_a_drop(steady):
    rig, service, pid = steady
    with service.client(shared_memory_mb=1) as client, service.client() as consumer:
        inode = share(client)
        subscription = consumer.subscribe("busy", timeout_s=60)
        with client.stream("puppet", "busy", overflow="drop_oldest", max_pending=2) as stream:
            with rig.blocker() as held:
                stream.send(feed(0, held))
                rig.runner_of(held)
                assert inode in mapped(pid)
                for seed in range(1, 30):
                    stream.send(feed(seed))
                    client.status()
            for seed in range(30, 100):
                stream.send(feed(seed))
        produced, consumed = list(stream.results()), list(subscription)
        assert is_read_by(pid, inode, client)
    assert codes(produced) == codes(consumed) and len(produced) == 100
    assert set(codes(produced)) == {"ok", "dropped"} and produced[-1].error is None
    for result in produced + consumed:
        if not result.error:
            assert_own(result.outputs, result.seq)


def test_slots_come_back_after_errors(steady):
    _, service, pid = steady
    with service.client(shared_memory_mb=BYTES / 2**20) as client:
        inode = share(client)
        with fails("invalid_input"):
            client.infer("bytes", np.zeros((1, BYTES // 4), np.float32))
        with fails("invalid_input"):
            client.infer("puppet", {"big": noise(1, BYTES), "x": object()})
        with frozen(pid), fails("deadline_exceeded"):
            client.infer("puppet", feed(2), deadline_ms=50)
        assert_own(client.infer("puppet", feed(3)), 3)
        until(lambda: inode not in mapped(pid))
        assert is_read_by(pid, inode, client)


def test_slots_survive_a_killed_worker_and_then_a_killed_broker(rig, sockets):
    addresses = {"bind": f"{sockets}/clients", "worker_bind": f"{sockets}/workers"}
    model = save(PUPPET, rig.folder, "puppet")
    with ExitStack() as stack:
        first = stack.enter_context(broker(**addresses))
        supervisors = [stack.enter_context(worker(first, model, command=rig.command)) for _ in range(2)]
        client = stack.enter_context(first.client(unavailable_after_s=100))
        until(lambda: len(client.status()["workers"]) == 2, 90)
        pids = set(first.worker_pids())
        inode = share(client)

        with rig.blocker() as held, client.stream("puppet") as stream:
            for seed in range(8):
                stream.send(feed(seed, held if seed == 0 else None))
            owner = psutil.Process(victim := rig.runner_of(held)).ppid()
            os.kill(victim, signal.SIGKILL)
            next(each for each in supervisors if each.pid == owner).stop(signal.SIGKILL)
            (survivor,) = pids - {victim}
            assert rig.runner_of(held, attempt=1) == survivor and inode in mapped(survivor)
        assert_all_own(stream.results(), 8)
        # The lost worker might still read the old memory.
        inode = share(client)

        before = mapped()
        with rig.blocker() as held, client.stream("puppet") as stream:
            for seed in range(8):
                stream.send(feed(seed, held if seed == 0 else None))
            rig.runner_of(held)
            first.stop(signal.SIGKILL)
            stack.enter_context(broker(**addresses))
            client.status(60)
            for seed in range(8, 16):
                stream.send(feed(seed))
        assert_all_own(stream.results(), 16)
        (renewed,) = mapped() - before
        assert is_read_by(survivor, renewed, client)
        until(lambda: inode not in mapped(survivor))


def test_a_worker_that_cannot_map_the_memory_gets_the_bytes_from_the_broker(tmp_path):
    elsewhere = (
        "from inferlane_transport import shared_memory as s; s.SUPPORTED = False\n"
        "import inferlane_cli.__main__"
    )
    command = [sys.executable, "-c", elsewhere]
    with (
        broker() as service,
        worker(service, save(PUPPET, tmp_path, "puppet"), command=command) as process,
        service.client(shared_memory_mb=1) as client,
    ):
        inode = share(client)
        assert_all_own(client.map("puppet", map(feed, range(20))), 20)
        assert inode in mapped(service.pid) and not mapped(process.pid)


def offer(connection, **segment):
    connection.send("share", segment=segment)
    return connection.receive()[0].get("accepted")


def read_at(connection, offset, size=16):
    """What the model sees at this offset, or the error's code."""
    tensor = {"name": "x", "dtype": "uint8", "shape": [1, size]}
    connection.send("open", stream=offset, model="bytes")
    run = {"stream": offset, "seq": 0, "tensors": [tensor], "offsets": [offset]}
    connection.send("requests", b"", runs=[run])
    header, payload = connection.receive()
    (outcome,) = header["outcomes"]
    return outcome["error"]["code"] if "error" in outcome else payload[0]


def test_a_peer_is_served_only_from_within_its_own_segment(steady, tmp_path):
    own, other = shared_memory.create(4096), shared_memory.create(4096)
    own.view[4096:4112], other.view[4096:4112] = b"o" * 16, b"x" * 16
    (tmp_path / "copy").write_bytes(own.view)
    with peer(steady[1].endpoint) as owner, peer(steady[1].endpoint) as stranger:
        owner.greet()
        stranger.greet()
        assert offer(owner, **asdict(other.ref))
        assert read_at(owner, 4096) == b"x" * 16

        assert not offer(stranger, **asdict(other.ref) | {"secret": own.ref.secret})
        assert read_at(stranger, 4096) == "invalid_input"
        with (tmp_path / "copy").open("rb") as file:
            assert not offer(stranger, **asdict(own.ref) | {"fd": file.fileno()})
            assert read_at(stranger, 4097) == "invalid_input"

        assert offer(stranger, **asdict(own.ref))
        assert read_at(stranger, 4098, 4) == b"oooo"
        assert [read_at(stranger, offset) for offset in (0, 8190, 1 << 40)] == ["invalid_input"] * 3


def test_a_node_reads_the_last_one_s_output_in_place_even_after_its_worker_is_killed(tmp_path):
    nodes = {"first": {"model": "bytes"}, "wait": step("sleep", "first", options={"ms": 20}, workers=1)}
    config = configure(tmp_path, {"bytes": echo("uint8")}, pipelines={"p": pipeline(nodes)})
    with serve(config) as service, service.client(shared_memory_mb=0) as client:
        pids = {name: each["pid"] for each in client.status()["workers"] for name in each["providers"]}
        results = client.map("p", (noise(1, BYTES, seed=seed) for seed in range(40)), max_pending=8)
        for seed, result in enumerate(results):
            assert np.array_equal(result.outputs["y"], noise(1, BYTES, seed=seed))
            if seed == 20:
                assert mapped(pids["bytes"], BYTES) & mapped(pids["p/wait"], BYTES)
                os.kill(pids["bytes"], signal.SIGKILL)
        assert seed == 39
