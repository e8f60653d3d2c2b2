"""Keys, allow-lists, and listening beyond loopback."""

import asyncio

import pytest

from inferlane import AsyncClient, Client
from tests.support.keys import Keys
from tests.support.models import assert_outputs, configure, rows
from tests.support.programs import own_network
from tests.support.service import (
    ANY_ADDRESSES,
    ANY_PORT,
    COMMAND,
    Service,
    broker,
    codes,
    fails,
    output,
    refusal,
    serve,
    until,
    worker,
)

(X,) = rows(1)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return Keys(tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def guarded(keys):
    with serve(keys.config, "--worker-bind", ANY_PORT) as service:
        yield service


@pytest.fixture
def member(guarded, keys):
    with guarded.client(**keys.keywords("clients/door")) as client:
        yield client


def test_listed_clients_and_workers_are_admitted(guarded, keys, member, run_mlp):
    assert_outputs(member.infer("mlp", X), run_mlp({"x": X}))
    assert output("status", "--connect", guarded.endpoint, *keys.flags("clients/door")).startswith("ready")
    with worker(guarded, keys.config, *keys.flags("workers/gpu")) as process:
        until(
            lambda: any(entry["name"].endswith(f"-{process.pid}") for entry in member.status()["workers"]), 90
        )
        assert process.stop() == 0


UNWELCOME = {
    "no key": [None],
    "unlisted key": ["stranger"],
    "wrong broker key": ["{own}", "stranger"],
    "the other side's key": ["{other}"],
}


def key_names(case, own, other):
    return [name and name.format(own=own, other=other) for name in UNWELCOME[case]]


@pytest.mark.parametrize("case", UNWELCOME)
def test_another_client_is_unauthorized(guarded, keys, member, case):
    received = member.status()["received"]
    with guarded.client(**keys.keywords(*key_names(case, "clients/door", "workers/gpu"))) as client:
        for call in (lambda: client.infer("mlp", X), client.status, lambda: client.subscribe("door")):
            with fails("unauthorized", "refused the connection; check"):
                call()
    assert member.status()["received"] == received


def test_an_unlisted_key_is_logged(guarded, keys):
    with guarded.client(**keys.keywords("stranger")) as client, fails("unauthorized", "refused"):
        client.status()
    assert guarded.expect(r"WARNING.*key is not among the clients under \[security\]")


@pytest.mark.parametrize("case", UNWELCOME)
def test_another_worker_is_unauthorized(guarded, keys, case):
    joined = guarded.log.count("joined")
    flags = keys.flags(*key_names(case, "workers/gpu", "clients/door"))
    assert "unauthorized" in refusal(
        "worker", keys.config, "--broker", guarded.worker_endpoint, *flags, timeout=30
    )
    assert guarded.log.count("joined") == joined


def test_the_commands_and_the_async_client_say_unauthorized_too(guarded):
    async def infer():
        async with AsyncClient(guarded.endpoint) as client:
            await client.infer("mlp", X)

    with fails("unauthorized"):
        asyncio.run(infer())
    assert "unauthorized" in refusal("status", "--connect", guarded.endpoint)


def test_a_client_with_keys_does_not_fall_back_to_an_open_broker(service, keys):
    with service.client(**keys.keywords("clients/door")) as client:
        assert codes(client.map("mlp", [X])) == ["unauthorized"]


def test_an_empty_allow_list_admits_nobody(tmp_path, keys):
    with (
        broker(configure(tmp_path, security={"key": keys.security["key"]})) as service,
        service.client(**keys.keywords("clients/door")) as client,
        fails("unauthorized"),
    ):
        client.status()


def test_a_missing_allow_list_stops_the_start(tmp_path, keys):
    config = configure(tmp_path, security=keys.security | {"clients": ["absent"]})
    error = refusal("broker", config, *ANY_ADDRESSES, "--worker-bind", ANY_PORT)
    assert f"{tmp_path / 'absent'} does not exist" in error


def test_misused_key_files_are_named(keys, sockets):
    own = keys.keywords("clients/door")
    for keywords, message in (
        ({"secret_key": own["secret_key"]}, "give both"),
        (own | {"secret_key": own["broker_key"]}, "holds only a public key"),
        (own | {"broker_key": keys.config}, "is not a key file"),
    ):
        with pytest.raises(ValueError, match=message):
            Client(f"{sockets}/nobody", **keywords)


@pytest.fixture(scope="module")
def isolated():
    """The command in a network namespace of its own, where no address leads anywhere."""
    return [*own_network(), *COMMAND]


@pytest.fixture
def everywhere(sockets):
    return ["--bind", f"{sockets}/clients", "--worker-bind", f"{sockets}/workers", "--metrics", "0.0.0.0:0"]


@pytest.mark.parametrize(("flag", "host"), [("--bind", "*"), ("--worker-bind", "0.0.0.0")])
def test_listening_beyond_loopback_without_keys_is_refused(isolated, everywhere, flag, host):
    error = refusal("broker", *everywhere, flag, f"tcp://{host}:*", command=isolated)
    assert "inferlane keygen" in error and "--insecure" in error


@pytest.mark.parametrize("permit", ["--insecure", "keys"])
def test_keys_or_insecure_permit_listening_beyond_loopback(isolated, everywhere, keys, permit):
    argument = keys.config if permit == "keys" else permit
    with Service("broker", argument, *everywhere, "--bind", "tcp://0.0.0.0:*", command=isolated) as service:
        assert service.wait_listening().endpoint.startswith("tcp://0.0.0.0:")
