import pytest

from tests.support.broker_rig import BrokerRig


@pytest.fixture
def rig():
    return BrokerRig()
