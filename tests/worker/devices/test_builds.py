"""`install-runtime` on stand-in drivers, with an installer that records its requirements."""

import platform
import re
import sys

import pytest
from typer.testing import CliRunner

from inferlane_cli.main import app
from inferlane_schemas.errors import SetupError
from inferlane_worker.devices import runtimes
from tests.support.nvidia_driver import H100, P100, RTX5090, T4, V100, DriverLibrary, use_driver

K80, B200, B300 = ("Tesla K80", 3, 7), ("NVIDIA B200", 10, 0), ("NVIDIA B300", 10, 3)
INSTALLER = """
import pathlib, sys
target = pathlib.Path(sys.argv[2])
(target / "onnxruntime").mkdir(parents=True)
(target / "asked").write_text("\\n".join(sys.argv[3:]))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the command, and gives its output and the requirements that reached the installer."""
    monkeypatch.setenv(runtimes.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(runtimes, "_installer", lambda: [sys.executable, "-S", "-c", INSTALLER])

    def run(driver, kind, *options, machine="x86_64"):
        monkeypatch.setattr(platform, "machine", lambda: machine)
        use_driver(monkeypatch, driver)
        result = CliRunner().invoke(app, ["install-runtime", kind, *options], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output, (runtimes.folder(kind) / "asked").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("driver", "version", "cuda"),
    [
        (DriverLibrary(13000, T4, H100, RTX5090), "1.32.0", 13),
        (DriverLibrary(14000, H100), "1.32.0", 13),
        (DriverLibrary(13000, B200), "1.28.0", 13),
        (DriverLibrary(13000, B300), "1.26.0", 12),
        (DriverLibrary(12090, H100), "1.26.0", 12),
        (DriverLibrary(12000, P100), "1.26.0", 12),
        (DriverLibrary(13000, H100, V100), "1.26.0", 12),
        (DriverLibrary(12040), "1.26.0", 12),
        (None, "1.32.0", 13),
    ],
)
def test_the_build_fits_the_driver_and_every_gpu(driver, version, cuda, install):
    _, asked = install(driver, "cuda")
    assert asked[0] == f"onnxruntime-gpu=={version}"
    assert re.fullmatch(
        rf"cuda-toolkit\S+=={cuda}\.[\d.]+ nvidia-cudnn-cu{cuda}==9[\d.]+", " ".join(asked[1:])
    )


def test_the_command_says_what_it_found_and_chose(install):
    output, _ = install(DriverLibrary(12040, T4, T4), "cuda")
    assert output.splitlines() == [
        "found an NVIDIA driver for CUDA 12.4, with Tesla T4 (compute capability 7.5)",
        "chose onnxruntime-gpu 1.26.0 for CUDA 12, which needs driver 525 or later",
        f"installed in {runtimes.folder('cuda')}",
    ]
    assert "found no NVIDIA driver; --cuda" in install(None, "cuda")[0]


@pytest.mark.parametrize("cuda", [12, 13])
def test_tensorrt_adds_release_10_for_the_same_cuda(cuda, install):
    driver = DriverLibrary(cuda * 1000, T4)
    *common, last = install(driver, "tensorrt")[1]
    assert common == install(driver, "cuda")[1]
    assert last.startswith(f"tensorrt-cu{cuda}-libs==10.")


def test_a_cuda_release_that_is_asked_for_is_installed_even_if_it_does_not_fit(install):
    assert install(None, "cuda", "--cuda", "12")[1][0] == "onnxruntime-gpu==1.26.0"
    output, asked = install(DriverLibrary(13000, B200), "cuda", "--cuda", "13")
    assert asked[0] == "onnxruntime-gpu==1.28.0" and "will not run" not in output
    output, asked = install(DriverLibrary(12040, T4), "cuda", "--cuda", "13")
    assert asked[0] == "onnxruntime-gpu==1.32.0"
    assert re.search("will not run on this machine.*driver 580", output)


def test_requirements_replace_the_pins_and_the_choice(install):
    options = ["--requirement", "mine.whl", "--requirement", "other==1"]
    assert install(DriverLibrary(11040, K80), "tensorrt", *options)[1] == ["mine.whl", "other==1"]


def test_openvino_is_pinned(install):
    assert install(None, "openvino")[1] == ["onnxruntime-openvino==1.24.1"]


def test_arm_has_its_own_build(install):
    assert install(DriverLibrary(13000, B200), "cuda", machine="aarch64")[1][0] == "onnxruntime-gpu==1.32.0"


@pytest.mark.parametrize(
    ("driver", "arguments", "machine", "message"),
    [
        (DriverLibrary(11080, T4), "cuda", "x86_64", "supports CUDA 11.8.*driver 525 or later"),
        (DriverLibrary(12080, H100), "cuda", "aarch64", "supports CUDA 12.8.*driver 580 or later"),
        (DriverLibrary(12000, T4, K80), "cuda", "x86_64", r"no kernels for Tesla K80 \(.* 3.7\), .*6.0"),
        (DriverLibrary(13000, T4, V100), "tensorrt", "x86_64", "7.5 or later.* has Tesla V100.*use cuda"),
        (None, "tensorrt", "aarch64", "no TensorRT provider on Arm"),
        (None, "cuda --cuda 11", "x86_64", "give --cuda 12 or 13"),
        (None, "openvino --cuda 12", "x86_64", "leave it out"),
        (None, "cuda --cuda 12 --requirement mine.whl", "x86_64", "give only one"),
    ],
)
def test_what_cannot_work_is_refused_before_any_download(
    driver, arguments, machine, message, install, tmp_path
):
    with pytest.raises(SetupError, match=message):
        install(driver, *arguments.split(), machine=machine)
    assert list(tmp_path.iterdir()) == []
