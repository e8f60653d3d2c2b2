"""JSON logs, and the limit on repeats."""

import json
import logging
import os
import signal
import time
from datetime import datetime
from logging.handlers import BufferingHandler

import pytest

from inferlane_cli.commands.demo import MODEL
from inferlane_cli.output.logs import REPEATS, RepeatLimiter
from tests.support.graphs import mlp
from tests.support.models import configure
from tests.support.service import broker, cli, script, serve, until


def limited(window_s):
    kept, log = BufferingHandler(10_000), logging.Logger("test")
    log.addHandler(RepeatLimiter(kept, window_s))
    return log, lambda: [record.getMessage() for record in kept.buffer]


def test_a_repeated_error_is_counted_and_does_not_hide_others():
    log, lines = limited(3600)
    for number in range(500):
        log.error("request %d failed", number)
        log.info("joined")
    log.error("the disk is full")
    assert lines().count("joined") == 500
    errors = [line for line in lines() if line != "joined"]
    assert errors == [*(f"request {number} failed" for number in range(REPEATS)), "the disk is full"]

    log.handlers[0].flush()
    log.error("request 500 failed")
    assert lines()[-2:] == ["request 499 failed (the last of 490 left out as repeats)", "request 500 failed"]


def test_the_count_comes_at_the_end_of_the_window_without_a_further_error():
    log, lines = limited(0.01)
    with log.handlers[0].lock:
        for _ in range(REPEATS + 3):
            log.warning("100% lost")
    until(lambda: lines()[REPEATS:] == ["100% lost (the last of 3 left out as repeats)"])


def test_errors_that_all_differ_are_bounded_too():
    log, lines = limited(3600)
    for code in range(0x4E00, 0x4E00 + 5000):
        log.error("no model %s", chr(code))
    assert len(lines()) == 256 + REPEATS


def test_serve_and_its_children_log_json():
    with serve(MODEL, "--log-json") as service:
        os.kill(service.worker_pids()[0], signal.SIGKILL)
        service.expect("starting another.*\n")
        assert service.stop() == 0
        entries = [json.loads(line) for line in service.log.splitlines()]
    assert {("serve", "info"), ("worker-0", "info"), ("serve", "warning")} <= {
        (entry["source"], entry["level"]) for entry in entries
    }
    assert all(datetime.fromisoformat(entry["time"]).tzinfo and entry["message"] for entry in entries)


def test_a_broker_says_that_it_stood_still_and_that_it_stops(tmp_path):
    with broker(configure(tmp_path, {"mlp": mlp()}, broker={"worker_timeout_s": 1})) as service:
        service.status()
        os.kill(service.pid, signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(service.pid, signal.SIGCONT)
        service.expect(r"stood still for \d+ s")
        assert service.stop() == 0
        assert service.log.count("stopping, with 0 request(s) to finish") == 1


@pytest.mark.parametrize("command", ["broker", "worker", "gateway"])
def test_a_failed_start_is_json_too(command, tmp_path):
    done = cli(command, tmp_path / "missing.toml", "--log-json")
    entry = json.loads(done.stderr)
    assert (done.returncode, entry["source"], entry["level"]) == (1, command, "critical")
    assert "missing.toml" in entry["message"]


def test_libraries_warnings_and_crashes_are_one_json_line_each_and_repeats_are_reported_at_exit():
    source = """
        import logging, warnings
        from inferlane_cli.output.logs import set_up_logs
        set_up_logs("worker", as_json=True)
        warnings.warn("old")
        for _ in range(12):
            logging.getLogger("library").error("two\\nlines")
        raise KeyError("bug")
    """
    process = script(source)
    assert process.wait() == 1
    warning, *repeats, crash, count = map(json.loads, process.log.splitlines())
    assert "old" in warning["message"] and [entry["message"] for entry in repeats] == ["two\nlines"] * REPEATS
    assert "KeyError" in crash["exception"] and "the last of 2 left out" in count["message"]
