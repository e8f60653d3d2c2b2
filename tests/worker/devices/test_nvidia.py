import pytest

from inferlane_worker.devices.nvidia import Driver, Gpu, NoDriverError, compute_capability, find_driver
from tests.support.nvidia_driver import H100, T4, DriverLibrary, use_driver


def test_the_driver_gives_its_cuda_release_and_its_gpus(monkeypatch):
    use_driver(monkeypatch, DriverLibrary(12040, T4, H100))
    assert find_driver() == Driver((12, 4), (Gpu("Tesla T4", (7, 5)), Gpu("NVIDIA H100", (9, 0))))
    assert [compute_capability(index) for index in (-1, 0, 1, 2)] == [None, (7, 5), (9, 0), None]


@pytest.mark.parametrize(
    ("status", "fault"), [(100, "CUDA_ERROR_NO_DEVICE"), (803, "DRIVER_MISMATCH"), (12345, "error 12345")]
)
def test_a_driver_that_cannot_start_says_why(status, fault, monkeypatch):
    use_driver(monkeypatch, DriverLibrary(13000, T4, status=status))
    driver = find_driver()
    assert (driver.cuda, driver.gpus) == ((13, 0), ())
    assert driver.fault.startswith("cuInit gave") and driver.fault.endswith(fault)
    assert compute_capability(0) is None


@pytest.mark.parametrize(("library", "cause"), [(None, "cannot open shared"), (DriverLibrary(0), "error 34")])
def test_an_absent_library_or_a_stub_is_no_driver(library, cause, monkeypatch):
    use_driver(monkeypatch, library)
    with pytest.raises(NoDriverError, match=cause):
        find_driver()
    assert compute_capability(0) is None
