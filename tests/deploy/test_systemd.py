import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from inferlane import Client
from inferlane_schemas.config.toml import load_config
from tests.deploy import hosts
from tests.support.programs import program

FOLDER = hosts.DEPLOY / "systemd"
UNITS = sorted(path.name for path in FOLDER.glob("*.service"))
PROGRAM = "/opt/inferlane/bin/inferlane"


def settings(path):
    return dict(re.findall(r"^(\w+)=(.*)", path.read_text().replace("\\\n", " "), re.MULTILINE))


def arguments(unit):
    """The unit's command line as systemd expands it, for the instance `cpu`."""
    service, variables = settings(FOLDER / unit), {}
    if file := service.get("EnvironmentFile"):
        variables = settings(FOLDER / Path(file).relative_to("/etc/inferlane"))
    line = re.sub(r"\$(\w+)", lambda found: variables[found[1]].strip('"'), service["ExecStart"])
    command, *rest = shlex.split(line.replace("%i", "cpu"))
    assert command == PROGRAM
    return rest


@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_parses_and_has_time_to_drain(unit):
    hosts.parse(arguments(unit))
    needs = hosts.stop_takes_s(arguments(unit), load_config(FOLDER / "inferlane.toml"))
    assert int(settings(FOLDER / unit)["TimeoutStopSec"]) > needs


@pytest.mark.parametrize(
    "units",
    [
        ["inferlane.service"],
        ["inferlane-worker@.service", "inferlane-broker.service", "inferlane-gateway.service"],
    ],
    ids=["together", "apart"],
)
def test_the_units_command_lines_serve_reload_and_stop(units, keys, tmp_path):
    host = hosts.Host(tmp_path)
    host.write("/etc/inferlane/inferlane.toml", (FOLDER / "inferlane.toml").read_text())
    host.add_model("/etc/inferlane/models")
    shutil.copytree(keys, host.path("/etc/inferlane/keys"))
    with ExitStack() as stack:
        running = {unit: stack.enter_context(host.run(arguments(unit))) for unit in units}
        host.wait_for(8000, "/v2/health/ready", running[units[-1]])
        assert host.get(9570, "/readyz") == 200
        for unit, process in running.items():
            if "ExecReload" in settings(FOLDER / unit):
                process.popen.send_signal(signal.SIGHUP)
                process.expect("reloaded")
        with Client(
            f"tcp://{host.address(5570)}",
            secret_key=keys / "clients/app.key_secret",
            broker_key=keys / "broker.key",
        ) as client:
            hosts.assert_client_is_served(client)
        hosts.assert_http_is_served(host.address(8000), keys / "token")
        assert [running[unit].stop() for unit in reversed(units)] == [0] * len(units)


def verify(folder, old="", new=""):
    """The check wants the program to exist, so the copies name the one that is installed here."""
    for unit in UNITS:
        text = (FOLDER / unit).read_text().replace(old, new)
        (folder / unit).write_text(text.replace(PROGRAM, str(Path(sys.executable).with_name("inferlane"))))
    paths = [folder / unit.replace("@", "@cpu") for unit in UNITS]
    command = [program("systemd-analyze"), "verify", "--recursive-errors=no", "--man=no", *paths]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.external
def test_systemd_accepts_the_units(tmp_path):
    done = verify(tmp_path)
    assert done.returncode == 0 and "inferlane" not in done.stderr, done.stderr


@pytest.mark.external
@pytest.mark.parametrize(
    ("old", "new"), [("KillMode", "KilMode"), ("=strict", "=strikt"), (PROGRAM, "/nowhere")]
)
def test_systemd_refuses_a_fault(tmp_path, old, new):
    done = verify(tmp_path, old, new)
    assert done.returncode and new.lstrip("=") in done.stderr, done.stderr
