"""`send` and `consume` leave nobody waiting when they are stopped."""

import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.service import COMMAND

BROKEN_PIPE = "broken-pipe"
EXIT_STATUS = {
    signal.SIGINT: 130,
    signal.SIGTERM: -signal.SIGTERM,
    signal.SIGHUP: -signal.SIGHUP,
    BROKEN_PIPE: 1,
}
every_stop = pytest.mark.parametrize("how", EXIT_STATUS, ids=lambda how: getattr(how, "name", how))
X = np.ones((1, 2), np.float32)


@contextmanager
def started(*arguments, command=COMMAND, on_hangup=signal.SIG_DFL):
    def set_handlers():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, on_hangup)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *map(str, arguments)], preexec_fn=set_handlers, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def stop(process, how):
    if how == BROKEN_PIPE:
        process.stdout.close()
    else:
        process.send_signal(how)


def assert_stopped(process, how):
    assert process.wait(30) == EXIT_STATUS[how]
    assert b"Traceback" not in process.stderr.read()


@every_stop
def test_a_stopped_send_ends_its_stream(service, client, tmp_path, how):
    np.save(tmp_path / "rows.npy", np.ones((200_000, 2), np.float32))
    subscription = client.subscribe(name := f"stopped-send-{how}", timeout_s=30)
    flags = ["--rows", 1, "--stream", name, "--connect", service.endpoint]
    with started("send", "echo", tmp_path / "rows.npy", *flags) as process:
        assert process.stdout.readline()
        stop(process, how)
        assert_stopped(process, how)
    seqs = [result.seq for result in subscription]
    assert seqs == list(range(len(seqs))) and 0 < len(seqs) < 200_000


@every_stop
def test_a_stopped_consume_closes_its_client(service, client, how):
    # The broker would also notice the connection's end, so the command itself is asked what it did.
    source = (
        "import sys, inferlane, inferlane_cli.main\n"
        "close = inferlane.Client.close\n"
        "inferlane.Client.close = lambda *a, **k: (close(*a, **k), print('closed', file=sys.stderr))\n"
        "inferlane_cli.main.main()"
    )
    name = f"stopped-consume-{how}"
    arguments = ["consume", name, "--lossless", "--connect", service.endpoint]
    with started(*arguments, command=[COMMAND[0], "-c", source]) as process:
        assert b"subscribed" in process.stderr.readline()
        stop(process, how)
        client.stream("echo", name).send(X)
        assert b"closed" in process.stderr.readline()
        assert_stopped(process, how)


def test_consume_under_nohup_ignores_a_hangup(service, client):
    with started("consume", "nohup", "--connect", service.endpoint, on_hangup=signal.SIG_IGN) as process:
        assert b"subscribed" in process.stderr.readline()
        process.send_signal(signal.SIGHUP)
        with client.stream("echo", "nohup") as stream:
            stream.send(X)
        assert process.wait(30) == 0
