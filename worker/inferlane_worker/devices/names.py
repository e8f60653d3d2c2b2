"""Device names, and setting a process up for one. Imports neither numpy nor onnxruntime.

A device is `kind[:which][,option=value...]`, and `a|b` tries `a`, then `b`.
"""

import math
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.devices import builds, runtimes

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"

# TensorRT has no option for TF32. NVIDIA's libraries read this variable, once in each process.
TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"

_FORMS = "write cpu, cpu:0-3, cuda:0, tensorrt:0, openvino:CPU or a provider's name"
_MAX_CPUS = 8192
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


@dataclass(frozen=True)
class Device:
    # As the user wrote it, less the options.
    label: str
    kind: str
    which: str
    options: Mapping[str, str]
    cpus: frozenset[int] | None = None

    @property
    def runtime(self) -> str | None:
        """The argument of `inferlane install-runtime` that provides this device."""
        return self.kind if self.kind in builds.PACKAGES else None

    @property
    def on_host(self) -> bool:
        """Whether it computes on this machine's CPUs."""
        if self.kind == "openvino":
            return self.which.upper() in ("", "CPU")
        return self.kind in ("cpu", "dnnl", "xnnpack", "acl")


def is_on(option: str | None) -> bool:
    """Whether a provider's option is set to true, in any provider's spelling."""
    return (option or "").lower() in ("1", "true")


def short_name(provider: str) -> str:
    """`cuda` for `CUDAExecutionProvider`, `CUDA` and `cuda`."""
    return provider.lower().removesuffix("executionprovider")


def parse_devices(text: str) -> list[Device]:
    """The devices to try, in order."""
    return [_parse(part.strip()) for part in text.split("|")]


def _parse(text: str) -> Device:
    label, *settings = re.split(r",\s*(?=[\w.]+=)", text)
    name, colon, which = label.partition(":")
    if not re.fullmatch(r"[A-Za-z]\w*", name) or (colon and not which) or "=" in which:
        raise SetupError(f"{quoted(text)} is not a device; {_FORMS}, then any options as ,key=value")
    kind = short_name(name)
    if kind == "gpu":
        raise SetupError(f"device {quoted(label)} does not say which kind of GPU; {_FORMS}")
    if which and kind not in ("cpu", "openvino") and not re.fullmatch(r"[0-9]{1,4}", which):
        raise SetupError(f"device {quoted(label)}: expected a number after the colon, as in {name}:0")
    options = dict(setting.split("=", 1) for setting in settings)
    return Device(label, kind, which, options, _cpu_list(label, which) if kind == "cpu" and which else None)


def _cpu_list(label: str, which: str) -> frozenset[int]:
    cpus: set[int] = set()
    for part in which.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CPUS:
            raise SetupError(f"device {quoted(label)}: expected CPU numbers, as in cpu:0-3 or cpu:0,2")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)


def is_cpu(device: str) -> bool:
    """Whether the first choice computes on this machine's CPUs, as `cpu` and `openvino:CPU` do."""
    return parse_devices(device)[0].on_host


def pinned_cpus(device: str) -> set[int] | None:
    """The CPUs to pin a worker on this device to. In a fallback list, the first entry with CPUs counts."""
    for choice in parse_devices(device):
        if choice.cpus is None:
            continue
        if not hasattr(os, "sched_setaffinity"):
            raise SetupError(f"device {quoted(choice.label)}: this system cannot pin a process; use cpu")
        allowed = os.sched_getaffinity(0)
        if missing := choice.cpus - allowed:
            raise SetupError(
                f"device {quoted(choice.label)}: this process may not use CPU {min(missing)}; "
                f"choose from {','.join(map(str, sorted(allowed)))}"
            )
        return set(choice.cpus)
    return None


def usable_cpus(root: Path = Path("/")) -> int:
    """How many threads can compute at once, given the affinity mask and any cgroup quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounding a quota up would have the kernel pause the threads in every period.
    return max(1, min([count, *(math.floor(quota) for quota in _quotas(root))]))


def _quotas(root: Path) -> list[float]:
    """The CPU quotas of this process's cgroup and of those above it."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in names for word in _read(folder / name).split()]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def prepare_process(device: str) -> None:
    """Pin this process, keep helper libraries to one thread, turn TF32 off, and select the runtime.

    Call it before numpy or onnxruntime is imported: both read these settings only then.
    """
    if cpus := pinned_cpus(device):
        os.sched_setaffinity(0, cpus)
    for variable in _THREAD_VARIABLES:
        os.environ[variable] = "1"
    choices = parse_devices(device)
    if any(choice.kind == "tensorrt" and not is_on(choice.options.get("use_tf32")) for choice in choices):
        os.environ[TF32_VARIABLE] = "0"
    for choice in choices:
        if choice.runtime and (folder := runtimes.serving(choice.runtime)):
            sys.path.insert(0, str(folder))
            return
