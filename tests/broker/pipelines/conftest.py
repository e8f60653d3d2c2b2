import pytest

from tests.support.fixtures import sockets  # noqa: F401
from tests.support.pipeline_rig import PipelineRig


@pytest.fixture
def start():
    """Starts a fake-clock broker with pipeline "p". When the test ends, the broker must hold nothing."""
    rigs = []

    def start(p=None, others=None, **options):
        rigs.append(PipelineRig({**({"p": p} if p else {}), **(others or {})}, **options))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.assert_empty()
