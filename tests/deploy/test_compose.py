import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from inferlane import Client
from inferlane_schemas.config.toml import load_config
from tests.deploy import hosts
from tests.support.programs import program

FOLDER = hosts.DEPLOY / "compose"
SERVICES = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]
INFERLANE = SERVICES["inferlane"]


def mounts(service):
    """The checkout's files and folders, by their paths in the container."""
    pairs = [volume.split(":")[:2] for volume in SERVICES[service]["volumes"] if volume.startswith(".")]
    return {Path(target): FOLDER / source for source, target in pairs}


def mounted(service, path):
    """The file of the checkout that a container sees at this path."""
    [found] = [
        source / Path(path).relative_to(target)
        for target, source in mounts(service).items()
        if Path(path).is_relative_to(target)
    ]
    assert found.exists(), found
    return found


def published(service):
    return {hosts.port_of(port) for port in SERVICES[service]["ports"]}


def test_every_port_is_published_on_loopback_only():
    assert {port.split(":")[0] for service in SERVICES.values() for port in service["ports"]} == {"127.0.0.1"}


def test_the_service_listens_on_its_ports_and_has_time_to_drain():
    flags = hosts.parse(INFERLANE["command"])
    listening = {flags[name].removeprefix("tcp://") for name in ("bind", "http", "grpc")}
    assert listening == {f"0.0.0.0:{port}" for port in published("inferlane")} and flags["insecure"]
    config = load_config(mounted("inferlane", *flags["sources"]))
    assert int(INFERLANE["stop_grace_period"].removesuffix("s")) > config.broker.drain_timeout_s


def test_prometheus_has_the_service_and_the_alerts():
    config = yaml.safe_load(mounted("prometheus", "/etc/prometheus/prometheus.yml").read_text())
    [job] = config["scrape_configs"]
    metrics = hosts.parse(INFERLANE["command"])["metrics"]
    assert job["static_configs"] == [{"targets": [metrics.replace("0.0.0.0", "inferlane")]}]
    [rules] = config["rule_files"]
    assert yaml.safe_load(mounted("prometheus", Path("/etc/prometheus", rules)).read_text())["groups"]


def test_grafana_has_prometheus_and_the_dashboard():
    def provisioned(folder, key):
        [file] = mounted("grafana", f"/etc/grafana/provisioning/{folder}").iterdir()
        [entry] = yaml.safe_load(file.read_text())[key]
        return entry

    source = urlsplit(provisioned("datasources", "datasources")["url"])
    assert source.hostname == "prometheus" and source.port in published("prometheus")
    dashboards = mounted("grafana", provisioned("dashboards", "providers")["options"]["path"])
    home = SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert mounted("grafana", home).parent == dashboards


def test_the_command_line_serves_and_the_health_check_tells(tmp_path):
    host = hosts.Host(tmp_path)
    host.add_model("/models")
    for target, source in mounts("inferlane").items():
        host.write(target, source.read_text())
    kind, python, *check = INFERLANE["healthcheck"]["test"]
    assert (kind, python) == ("CMD", "python")

    def healthy():
        command = [sys.executable, *map(host.translate, check)]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0

    assert not healthy()
    with host.run(INFERLANE["command"]) as process:
        host.wait_for(8000, "/v2/health/ready", process)
        assert healthy()
        with Client(f"tcp://{host.address(5570)}") as client:
            hosts.assert_client_is_served(client)
        hosts.assert_http_is_served(host.address(8000))
        assert process.stop() == 0


@pytest.mark.external
def test_compose_accepts_the_file_and_refuses_a_fault(tmp_path):
    def check(path):
        # This needs no engine, and is given none.
        environment = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/none", "DOCKER_CONFIG": str(tmp_path)}
        command = [program("docker-compose"), "-f", path, "config", "--quiet"]
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)

    done = check(FOLDER / "compose.yaml")
    assert (done.returncode, done.stderr) == (0, "")
    faulty = tmp_path / "compose.yaml"
    faulty.write_text((FOLDER / "compose.yaml").read_text().replace("read_only", "readonly"))
    done = check(faulty)
    assert done.returncode and "readonly" in done.stderr


@pytest.mark.external
def test_promtool_accepts_what_prometheus_is_given(tmp_path):
    for target, source in mounts("prometheus").items():
        shutil.copy(source, tmp_path / target.relative_to("/etc/prometheus"))
    command = [program("promtool"), "check", "config", tmp_path / "prometheus.yml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "rules found" in done.stdout, done.stdout + done.stderr
