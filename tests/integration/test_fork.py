"""A forked child is refused by the clients that it inherits, and leaves the parent's alone."""

import pytest

from tests.support.service import script

PRELUDE = """
    import asyncio, gc, os, signal, sys, threading, warnings
    import numpy as np
    from inferlane import AsyncClient, Client

    warnings.filterwarnings("ignore", ".*use of fork")
    small, large = np.ones((1, 2), np.float32), np.ones((1, 100_000), np.float32)

    def refused(call):
        try:
            call()
        except RuntimeError as error:
            assert "cannot be used after a fork" in str(error), error
        else:
            raise AssertionError("a call was not refused")

    def in_child():
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            return False
        signal.alarm(20)
        return True

    def assert_echoes(results, feeds):
        assert all(np.array_equal(r.outputs["y"], x) for r, x in zip(results, feeds, strict=True))
"""


def run(source, *arguments):
    with script(PRELUDE + source, *arguments) as program:
        assert program.wait() == 0
        assert program.log.splitlines() == ["parent is well"]


@pytest.mark.parametrize("ending", ["close", "collect", "exit"])
def test_an_inherited_client(service, ending):
    source = """
    client = Client(sys.argv[1])
    client.infer("echo", large)
    subscription = client.subscribe(name := f"forked-{os.getpid()}", lossless=True)
    stream, mapped = client.stream("echo", name), client.map("echo", [small] * 50, max_pending=4)
    next(mapped)
    # The last of these leave a run open, which the next send would join without any check.
    feeds = [2 * large, 3 * large, small, small, small]
    for x in feeds:
        stream.send(x)
    if in_child():
        for call in (
            lambda: stream.send(small),
            lambda: stream.send(-large),
            stream.skip,
            lambda: next(stream.results()),
            lambda: next(subscription),
            lambda: list(mapped),
            lambda: client.infer("echo", -large),
            lambda: client.submit("echo", -large),
            lambda: next(client.map("echo", [small])),
            lambda: client.stream("echo"),
            lambda: client.subscribe(name),
            client.status,
            client.wait_ready,
        ):
            refused(call)
        if sys.argv[2] == "close":
            stream.end(), subscription.close(), client.close()
        elif sys.argv[2] == "collect":
            del client, stream, subscription, mapped, call
            gc.collect()
        sys.exit()
    with stream:
        stream.send(4 * large)
    assert_echoes(stream.results(30), [*feeds, 4 * large])
    assert_echoes(subscription, [*feeds, 4 * large])
    assert_echoes(mapped, [small] * 49)
    print("parent is well")
    """
    run(source, service.endpoint, ending)


def test_an_inherited_future_that_is_pending_raises(sockets):
    source = """
    client = Client(sys.argv[1])
    future = client.submit("echo", small)
    if in_child():
        refused(future.result), refused(future.exception)
        future.cancel()
        sys.exit()
    assert not future.done()
    client.close(0)
    print("parent is well")
    """
    run(source, f"{sockets}/nobody")


def test_a_child_forked_while_the_main_thread_waits_has_the_users_handlers(sockets):
    source = """
    def fork():
        while signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            pass
        if in_child():
            os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        client.close(0)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    client = Client(sys.argv[1])
    threading.Thread(target=fork).start()
    try:
        client.status(30)
    except Exception as error:
        assert "closed" in str(error)
    print("parent is well")
    """
    run(source, f"{sockets}/nobody")


@pytest.mark.parametrize("ending", ["close", "collect", "exit"])
def test_an_inherited_async_client(service, ending):
    source = """
    async def begin():
        await client.infer("echo", large)
        subscription = await client.subscribe(name, lossless=True)
        stream = client.stream("echo", name)
        for x in feeds:
            await stream.send(x)
        return stream, subscription

    async def awaiting(call):
        await call()

    async def finish():
        async with stream:
            await stream.send(4 * large)
        assert_echoes([result async for result in stream.results(30)], [*feeds, 4 * large])
        assert_echoes([result async for result in subscription], [*feeds, 4 * large])
        await client.close()

    name, feeds = f"forked-{os.getpid()}", [2 * large, 3 * large, small, small, small]
    client, unused, loop = AsyncClient(sys.argv[1]), AsyncClient(sys.argv[1]), asyncio.new_event_loop()
    stream, subscription = loop.run_until_complete(begin())
    if in_child():
        for call in (
            lambda: stream.send(small),
            lambda: stream.send(-large),
            stream.skip,
            lambda: anext(stream.results()),
            lambda: anext(subscription),
            lambda: subscription,
            lambda: client.infer("echo", -large),
            lambda: unused.infer("echo", small),
            lambda: client.submit("echo", -large),
            lambda: anext(client.map("echo", [small])),
            lambda: client.stream("echo"),
            lambda: client.subscribe(name),
            client.status,
            client.wait_ready,
        ):
            refused(lambda: asyncio.run(awaiting(call)))
        if sys.argv[2] == "close":
            for call in (stream.end, subscription.close, client.close):
                asyncio.run(awaiting(call))
        elif sys.argv[2] == "collect":
            del client, stream, subscription, call, loop
            gc.collect()
        sys.exit()
    loop.run_until_complete(asyncio.wait_for(finish(), 30))
    print("parent is well")
    """
    run(source, service.endpoint, ending)
