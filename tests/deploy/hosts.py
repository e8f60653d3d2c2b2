"""Reads and runs deployed command lines, with a folder for the file system and loopback for the network."""

import http.client
import os
import re
import secrets
import shlex
import shutil
import socket
from contextlib import closing, contextmanager

import numpy as np
import typer

from inferlane_cli.main import app
from inferlane_schemas.config.toml import load_config
from tests.support.gateway import call
from tests.support.paths import ROOT
from tests.support.service import Process, output, until

DEPLOY = ROOT / "deploy"
MANUAL = ROOT / "docs" / "deploy.md"
DATA = ROOT / "cli" / "inferlane_cli" / "data"

_PATH = re.compile(r"(?<![\w/.])/(?=etc/inferlane|run/inferlane|models/)")
_ADDRESS = re.compile(r"(?:0\.0\.0\.0|127\.0\.0\.1):(\d+)")


def parse(arguments):
    """A command's parameters by name, as the real CLI reads them. Raises on a usage error."""
    name, *rest = arguments
    return typer.main.get_command(app).commands[name].make_context(name, rest).params


def port_of(address):
    return int(address.rpartition(":")[2])


def stop_takes_s(arguments, config):
    """The longest that this command may need after SIGTERM."""
    if arguments[0] == "worker":
        return max(model.run_timeout_s for model in config.models.values())
    return config.broker.drain_timeout_s


def make_keys(folder):
    """What the manual tells an operator to put in `folder`/keys."""
    [line] = re.findall(r"^inferlane (keygen .*)", MANUAL.read_text(), re.MULTILINE)
    output(*shlex.split(line), cwd=folder)
    (folder / "keys" / "token").write_text(secrets.token_hex() + "\n")
    return folder / "keys"


def expected():
    """The sample rows, and what bare onnxruntime makes of them."""
    import onnxruntime

    rows, session = np.load(DATA / "sample.npy"), onnxruntime.InferenceSession(DATA / "digits.onnx")
    feed = {session.get_inputs()[0].name: rows}
    return feed, session.run(["probabilities"], feed)[0]


def assert_client_is_served(client):
    feed, answer = expected()
    client.wait_ready("digits", timeout_s=60)
    np.testing.assert_allclose(client.infer("digits", feed)["probabilities"], answer, atol=1e-5)


def assert_http_is_served(address, token=None):
    feed, answer = expected()
    [(name, rows)] = feed.items()
    datatype = {"uint8": "UINT8", "float32": "FP32"}[rows.dtype.name]
    body = {
        "inputs": [{"name": name, "datatype": datatype, "shape": rows.shape, "data": rows.ravel().tolist()}],
        "outputs": [{"name": "probabilities"}],
    }
    path, headers = "/v2/models/digits/infer", {}
    if token:
        assert call(address, "POST", path, body)[0] == 401
        headers = {"authorization": f"Bearer {token.read_text().strip()}"}
    status, reply = call(address, "POST", path, body, headers)
    assert status == 200, reply
    np.testing.assert_allclose(reply["outputs"][0]["data"], answer.ravel(), atol=1e-5)


class Host:
    """One machine or container. Its paths lie under `root`, and each of its ports stands for a free one."""

    def __init__(self, root):
        self.root = root
        # Other tests pick their ports on 127.0.0.1, so they cannot take one between our choice and our use.
        self.ip = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
        self._ports = {}
        self.scratch = self.path("/scratch")
        self.scratch.mkdir(parents=True)
        os.utime(self.scratch, (0, 0))

    def path(self, path):
        return self.root / str(path).lstrip("/")

    def address(self, port):
        while port not in self._ports:
            with socket.create_server((self.ip, 0)) as probe:
                if (free := probe.getsockname()[1]) not in self._ports.values():
                    self._ports[port] = free
        return f"{self.ip}:{self._ports[port]}"

    def translate(self, text):
        return _ADDRESS.sub(lambda found: self.address(int(found[1])), _PATH.sub(f"{self.root}/", text))

    def write(self, path, text):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(self.translate(text))

    def add_model(self, folder):
        self.path(folder).mkdir(parents=True)
        shutil.copy(DATA / "digits.onnx", self.path(folder))

    @contextmanager
    def run(self, arguments):
        scratch = str(self.scratch)
        environment = os.environ | {"HOME": scratch, "TMPDIR": scratch}
        with Process(*map(self.translate, arguments), cwd=scratch, env=environment) as process:
            try:
                yield process
            finally:
                process.popen.terminate()
                process.wait()

    @property
    def has_written(self):
        """Whether anything was made in the home, working or temporary folder, even for a moment."""
        return self.scratch.stat().st_mtime != 0

    def get(self, port, path):
        """The HTTP status, or None while nothing listens."""
        try:
            with closing(http.client.HTTPConnection(self.address(port), timeout=30)) as connection:
                connection.request("GET", path)
                return connection.getresponse().status
        except ConnectionError:
            return None

    def wait_for(self, port, path, process):
        def answers():
            assert process.popen.poll() is None, process.log
            return self.get(port, path) == 200

        until(answers, 60, lambda: f"{path} does not answer 200:\n{process.log}")


def config_from(text, folder):
    (folder / "inferlane.toml").write_text(text)
    return load_config(folder / "inferlane.toml")
