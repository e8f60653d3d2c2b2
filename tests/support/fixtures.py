"""Services that many tests share. A test that harms a service starts its own."""

import tempfile

import onnx
import pytest

from inferlane_cli.commands.demo import MODEL as DIGITS
from tests.support import models
from tests.support.graphs import bare, mlp
from tests.support.rig import Rig
from tests.support.service import serve

# A busy machine must not look like a dead peer.
PATIENT = {"worker_timeout_s": 10, "client_timeout_s": 30}


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    served = {
        "mlp": mlp(),
        "echo": models.echo(),
        "scalar": models.echo(shape=""),
        "dtypes": models.echo_every_dtype(),
        "maximum": models.row_maximum(),
        "digits": onnx.load(DIGITS),
    }
    config = models.configure(tmp_path_factory.mktemp("service"), served, broker=PATIENT)
    with serve(config, workers=2, fresh=True) as service:
        yield service


@pytest.fixture
def client(service):
    with service.client() as client:
        yield client


@pytest.fixture(scope="session")
def run_mlp():
    return bare(mlp())


@pytest.fixture(scope="session")
def puppet_rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("puppet"))


@pytest.fixture(scope="session")
def puppet(puppet_rig):
    """One rigged worker."""
    with puppet_rig.serve(**PATIENT) as service:
        yield service


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture
def sockets():
    """The start of an ipc endpoint. Unlike a port, it stays ours while nothing listens there."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"ipc://{folder}"
