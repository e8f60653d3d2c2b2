"""Finds the outside programs that external tests run."""

import os
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT

INSTALLED = ROOT / ".cache" / "programs" / "bin"
DEBIAN_PACKAGES = {"systemd-analyze": "systemd", "ip": "iproute2", "openssl": "openssl", "ffmpeg": "ffmpeg"}


def program(name: str) -> str:
    """The program's path, from `scripts/install-programs` or else from PATH. Skips the test without it."""
    found = shutil.which(name, path=os.pathsep.join([str(INSTALLED), *os.get_exec_path()]))
    if found is None:
        package = DEBIAN_PACKAGES.get(name)
        command = f"apt-get install {package}" if package else "scripts/install-programs"
        pytest.skip(f"{name} is not installed; run `{command}`")
    return found


def own_network() -> list[str]:
    """The prefix that gives a command a network namespace of its own. Skips the test if there can be none."""
    unshare = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    return unshare
