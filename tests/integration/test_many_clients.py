"""One process with a thousand clients, and one that has run out of descriptors."""

import resource

import pytest

from tests.support.service import script

PRELUDE = """
    import asyncio, os, resource, sys, time
    import numpy as np
    from inferlane import AsyncClient, Client, InferenceError

    endpoint = sys.argv[1]
    row = lambda value: np.full((1, 2), value, np.float32)
    limits = lambda: resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits()[1]))
"""

THOUSAND = {
    "threads": """
    clients = [Client(endpoint) for _ in range(3)]
    assert limits()[0] == 1024
    clients += [Client(endpoint) for _ in range(997)]
    futures = [client.submit("echo", row(value)) for value, client in enumerate(clients)]
    assert [future.result(60)["y"][0, 0] for future in futures] == list(range(1000))
    assert clients[-1].infer("echo", row(7))["y"][0, 0] == 7
    for client in clients:
        client.close()
    """,
    "asyncio": """
    async def main():
        clients = [AsyncClient(endpoint) for _ in range(1000)]
        answers = await asyncio.gather(*(client.infer("echo", row(v)) for v, client in enumerate(clients)))
        assert [answer["y"][0, 0] for answer in answers] == list(range(1000))
        await asyncio.gather(*(client.close() for client in clients))

    asyncio.run(main())
    """,
}


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 10_000, reason="the hard limit is too low"
)
@pytest.mark.parametrize("kind", THOUSAND)
def test_a_thousand_clients_each_get_their_answer_from_the_usual_soft_limit(service, kind):
    with script(PRELUDE + THOUSAND[kind], service.endpoint) as program:
        assert program.wait() == 0, program.log


def test_at_the_hard_limit_a_client_says_so_and_works_again_once_there_is_room(service):
    source = """
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    client = Client(endpoint)
    client.infer("echo", row(0))

    def take_all():
        try:
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            pass

    taken = []
    for spare in range(7):
        take_all()
        for _ in range(spare):
            os.close(taken.pop())
        try:
            Client(endpoint).close()
        except OSError as error:
            assert "ulimit -Hn" in str(error), error
            print("refused")

    # With so low a limit, the descriptors of the broken connection cannot be used again.
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 128))
    connections = client._driver._connections
    client._driver.do(lambda: connections._drop(connections._peers[endpoint], 0))
    try:
        client.infer("echo", row(1))
    except InferenceError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    while taken:
        os.close(taken.pop())
    while client._driver.do(lambda: connections.core.barred):
        time.sleep(0.02)
    assert client.infer("echo", row(2))["y"][0, 0] == 2
    """
    with script(PRELUDE + source, service.endpoint) as program:
        assert program.wait() == 0, program.log
        assert "refused" in program.log and "unavailable: cannot open a client's sockets" in program.log
