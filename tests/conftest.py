import gc
import os

import pytest
from hypothesis import settings

from tests.support import forked

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenBLAS's idle threads otherwise spin for 0.1 s in each of the many processes that import numpy.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector from walking through every module and collected test, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _quick_starts(tmp_path_factory):
    # Sinks note their positions here. It is set first, since the fork server keeps its environment.
    os.environ["STATE_DIRECTORY"] = str(tmp_path_factory.mktemp("state"))
    forked.start_server()
