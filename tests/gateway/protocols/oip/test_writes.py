"""Which gRPC responses are written while some readers are stopped."""

import asyncio
from functools import partial

import grpc
import pytest

from inferlane_gateway.memory.budget import CallerUsage
from inferlane_gateway.protocols.oip.grpc_sockets import hang_up
from inferlane_gateway.protocols.oip.writes import Write, WriteScheduler

MB = 1 << 20


class Rig:
    def __init__(self):
        self.writes, self.begun, self.hung_up = WriteScheduler(512 * MB), [], []

    def add(self, name, now, cost=8 * MB, caller=None):
        go, close = partial(self.begun.append, name), partial(self.hung_up.append, name)
        self.writes.add(write := Write(caller or CallerUsage(), cost, now, go, close), now)
        self.writes.review(now)
        return write


def test_readers_that_come_later_pass_those_that_stopped_and_nobody_loses_anything():
    rig = Rig()
    for number in range(400):
        rig.add(number, number / 100)
    rig.writes.review(9)
    stuck = len(rig.begun)
    assert 8 * stuck <= 192
    for now in range(11, 290):
        rig.writes.end(rig.add("reader", now))
    assert rig.begun[stuck:] == ["reader"] * 279 and not rig.hung_up


def test_a_full_reserve_costs_the_oldest_stuck_write_its_connection():
    rig = Rig()
    stuck = [rig.add(number, number * 1.1) for number in range(25)]
    rig.add("reader", 28)
    assert rig.begun == list(range(25)) and not rig.hung_up
    rig.writes.review(30)
    assert rig.hung_up == [0]
    rig.writes.end(stuck[0])
    rig.writes.review(30)
    assert rig.begun[-1] == "reader"


def test_a_reader_that_came_among_stopped_ones_does_not_wait_for_ever():
    rig = Rig()
    for number in range(20):
        rig.add(number, 0)
    rig.writes.review(299)
    assert len(rig.begun) == 13
    for now in range(300, 310):
        rig.writes.review(now)
    assert sorted(rig.begun) == list(range(20))


def test_neither_one_caller_nor_one_huge_response_holds_up_others():
    rig, caller = Rig(), CallerUsage()
    rig.add("huge", 0, 2000 * MB)
    for _ in range(50):
        rig.add("greedy", 0, caller=caller)
    rig.add("other", 0)
    assert rig.begun == ["huge", *["greedy"] * 4, "other"]


def test_hanging_up_ends_a_stuck_write_and_no_other_connection():
    async def run():
        peers, ended = asyncio.Queue(), asyncio.Queue()

        async def flood(request, context):
            peers.put_nowait(context.peer())
            context.add_done_callback(lambda _: ended.put_nowait(request))
            await context.write(bytes(MB))
            await context.write(bytes(MB))

        methods = {"Flood": grpc.unary_stream_rpc_method_handler(flood)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("t", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        options = [
            ("grpc.http2.bdp_probe", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]
        connect = partial(grpc.aio.insecure_channel, f"127.0.0.1:{port}", options)
        async with connect() as first, connect() as second, asyncio.timeout(30):
            victim = first.unary_stream("/t/Flood")(b"victim")
            peer = await peers.get()
            other = second.unary_stream("/t/Flood")(b"other")
            await peers.get()
            hang_up(port, peer)
            assert await ended.get() == b"victim"
            with pytest.raises(grpc.RpcError):
                await victim.read()
                await victim.read()
            assert [len(message) async for message in other] == [MB, MB]
        await server.stop(0)

    asyncio.run(run())
