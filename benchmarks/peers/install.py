"""Gives each peer an environment of its own, and builds the load generator."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import cache
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CACHE = ROOT / ".cache" / "peers"
# Every side computes with the same releases of these, unless its list says why it cannot.
_SHARED = ("onnxruntime", "numpy", "opencv-python-headless")
_PYTHON = sysconfig.get_python_version()


def site_packages(environment: Path) -> Path:
    return environment / "lib" / f"python{_PYTHON}" / "site-packages"


def triton_home(environment: Path) -> Path:
    return site_packages(environment) / "pytriton" / "tritonserver"


@cache
def environment(peer: str) -> Path:
    """Installs it, unless it already holds just these versions."""
    lines = (HERE / "requirements" / f"{peer}.txt").read_text().splitlines()
    own = dict(line.split("==") for line in lines if not line.startswith("#"))
    pins = [
        f"{name}=={release}" for name, release in ({name: version(name) for name in _SHARED} | own).items()
    ]
    folder = CACHE / peer
    stamp, wanted = folder / "installed.txt", "\n".join([sys.version, *pins])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"installing {peer}", flush=True)
        venv.create(folder, clear=True, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        subprocess.run([*pip, "install", "-q", "--disable-pip-version-check", "--no-deps", *pins], check=True)
        if peer == "triton":
            home = triton_home(folder)
            stub = home / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
            for program in (shutil.copy(stub, home / "backends" / "python"), home / "bin" / "tritonserver"):
                Path(program).chmod(0o755)
        stamp.write_text(wanted)
    return folder


@cache
def load_generator() -> Path:
    source, program = HERE / "load.c", CACHE / "load"
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        if not shutil.which("cc"):
            raise SystemExit("the load generator needs a C compiler; install gcc or clang as `cc`")
        CACHE.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-o", program, source], check=True)
    return program
