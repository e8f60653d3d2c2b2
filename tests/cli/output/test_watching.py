"""The live view, drawn from a broker on a fake clock."""

import io
import re
from unittest.mock import Mock

import pytest
from rich.console import Console

from inferlane import InferenceError
from inferlane_cli.output import watching
from inferlane_cli.output.watching import Snapshot, render
from inferlane_schemas.wire.client import Requests, Run, Subscribe
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.worker import Answers, BatchReport
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker


def read(rig):
    return Snapshot(rig.status(), rig.now)


def screen(now, before=None, width=80, height=24):
    console = Console(file=io.StringIO(), width=width)
    console.print(render(now, before, width, height))
    return console.file.getvalue().splitlines()


def row(lines, name):
    (found,) = [cells for line in lines if (cells := re.split(r"\s{2,}", line.strip()))[0] == name]
    return found[1:]


def test_rates_latency_and_load_are_of_the_time_between_two_snapshots():
    rig = BrokerRig()
    worker, client = FakeWorker(rig), FakeClient(rig, name="door")
    client.send(*range(50))
    worker.answer_all()
    before = read(rig)
    client.send(*range(6))
    client.send(1, 2, error=Failure("upstream", "no frame"))
    rig.advance_to(0.2)
    worker.answer_all()
    worker.say(Answers([], [BatchReport("m", 6, 0, "ready", 0.0, 0.1, 0.9)]))
    rig.advance_to(2)

    lines = screen(read(rig), before)
    assert row(lines, "m") == ["1", "3", "1", "0", "150 ms", "6.0", "upstream"]
    assert row(lines, "1")[:5] == ["cpu", "fake", "█████░░░░░", "50%", "3"]
    assert row(lines, "door") == ["m", "3", "1", "0", "0 ms", "live"]
    assert row(screen(before), "m")[1:3] == ["-", "-"]
    after_restart = screen(Snapshot(before.status, 3), read(rig))
    assert row(after_restart, "m")[1:] == ["-", "-", "0", "-", "-", "ready"]


def test_a_broker_that_answers_again_does_not_pass_its_totals_for_a_rate(client, monkeypatch, capsys):
    def status(ok, answered):
        fields = client.status()
        fields["models"][0]["outcomes"] = {"ok": ok}
        return fields | {
            "brokers": [{"address": "a", "answered": True}, {"address": "b", "answered": answered}]
        }

    snapshots = [status(0, False), status(5000, True), status(5007, True), KeyboardInterrupt]
    monkeypatch.setattr(watching, "time", Mock(**{"monotonic.side_effect": [0, 1, 2]}))
    with pytest.raises(KeyboardInterrupt):
        watching.watch_status(Mock(**{"status.side_effect": snapshots}))
    assert re.findall(r"(?m)^digits +\d+ +(\S+)", capsys.readouterr().out) == ["-", "-", "7"]


@pytest.mark.parametrize(("workers", "ready", "shown"), [(2, True, "2"), (0, False, "0"), (0, True, "-")])
def test_a_ready_pipeline_is_not_shown_as_lacking_workers(workers, ready, shown):
    assert watching.worker_count(workers, ready) == shown


def test_a_stream_is_failing_while_its_errors_follow_each_other():
    rig = BrokerRig()
    worker, client = FakeWorker(rig), FakeClient(rig, name="door")
    states = []
    for code in ("upstream", "dropped", "upstream", "upstream", None):
        client.send(1, error=code and Failure(code, "why"))
        worker.answer_all()
        states.append(row(screen(read(rig)), "door")[-1])
    assert states == ["live", "live", "live", "failing: upstream", "live"]


def test_each_stream_says_what_it_waits_for():
    rig = BrokerRig()
    worker = FakeWorker(rig, rows=1)
    clients = {name: FakeClient(rig, name=name) for name in ("read", "run", "queue", "quiet", "skim", "done")}
    clients["read"].say(Subscribe(1, "read", lossless=True))
    clients["skim"].say(Subscribe(1, "skim"))
    clients["skim"].say(Subscribe(2, "awaited"))
    clients["run"].say(Subscribe(1, "run"))
    rig.advance_to(40)
    for name in ("read", "read", "skim", "run", "done"):
        clients[name].send(1)
    worker.answer_all()
    clients["done"].say(Requests([Run(0, 1, 0, end=True)]))
    clients["run"].send(1)
    clients["queue"].send(1)
    rig.advance_to(42)

    lines = screen(read(rig))
    assert [(line.split()[0], row(lines, line.split()[0])[-1]) for line in lines[-7:]] == [
        ("queue", "late: queued"),
        ("read", "late: consumer"),
        ("run", "late: running"),
        ("quiet", "silent 42 s"),
        ("skim", "1 unread"),
        ("awaited", "no producer"),
        ("done", "ended"),
    ]
    assert "no answer for 2.0 s" in row(lines, "1")


@pytest.mark.parametrize(("width", "height"), [(56, 12), (80, 24)])
def test_a_crowd_fits_the_screen_with_the_late_stream_on_it_and_names_stay_text(width, height):
    rig = BrokerRig()
    for number in range(100):
        FakeClient(rig, name=f"[red]\x1b[2J{number} " + "long name " * 20)
    FakeClient(rig, name="zoo").send(1)
    rig.advance_to(2)

    lines = screen(read(rig), None, width, height)
    assert len(lines) == height and row(lines, "zoo")[-2:] == ["2.0 s", "late: queued"]
    assert lines[-2].startswith("[red]\\x1b[2") and re.fullmatch(r"and \d+ more", lines[-1])


def test_the_view_goes_on_after_an_outage(client, monkeypatch, capsys):
    outage = InferenceError("unavailable", "no broker answers")
    flaky = Mock(**{"status.side_effect": [client.status(), outage, client.status(), KeyboardInterrupt]})
    monkeypatch.setattr(watching, "REFRESH_S", 0)
    with pytest.raises(KeyboardInterrupt):
        watching.watch_status(flaky)
    assert re.search(r"(?s)^ready.*digits.*no broker answers.*ready.*digits", capsys.readouterr().out)
