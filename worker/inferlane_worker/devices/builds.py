"""The pinned builds of onnxruntime, and the choice of one that fits this machine's driver and GPUs.

Before changing a pin, read the new wheel's provider libraries. `readelf -d` names the CUDA and TensorRT
libraries that they link, and `cuobjdump --list-elf --list-ptx` names the GPUs that they have kernels for.
"""

import platform
from dataclasses import dataclass

from inferlane_schemas.errors import SetupError, choices, quoted
from inferlane_worker.devices.nvidia import Driver, Gpu, NoDriverError, find_driver

PACKAGES = {"cuda": "onnxruntime-gpu", "tensorrt": "onnxruntime-gpu", "openvino": "onnxruntime-openvino"}
# The oldest driver for each major release of CUDA. It runs every minor release too.
DRIVERS = {12: 525, 13: 580}

_Capability = tuple[int, int]

_OPENVINO = "1.24.1"
# The release that every TensorRT provider below was compiled against. They link libnvinfer.so.10.
_TENSORRT = "10.14.1.48.post1"
_TENSORRT_OLDEST_GPU = (7, 5)
# Each toolkit release pins its libraries exactly. cuDNN 9.10 is the last for Pascal and Volta.
_TOOLKITS = {12: "12.8.1", 13: "13.0.2"}
_CUDNN = {12: "9.10.2.21", 13: "9.19.0.56"}
# A build with PTX runs on later GPUs too, because the driver compiles PTX for them.
_ANY_LATER = (99, 0)


@dataclass(frozen=True)
class Build:
    """One wheel of onnxruntime-gpu."""

    version: str
    cuda: int
    # The compute capabilities that it has kernels for, as ranges that include both ends.
    kernels: tuple[tuple[_Capability, _Capability], ...]

    def runs_on(self, gpu: Gpu) -> bool:
        return any(first <= gpu.capability <= last for first, last in self.kernels)


# In order of preference.
_X86_BUILDS = (
    Build("1.32.0", 13, (((7, 5), (9, 0)), ((12, 0), (12, 0)))),
    # For the B200, which the newer wheel has no kernels for.
    Build("1.28.0", 13, (((7, 5), (10, 0)), ((12, 0), _ANY_LATER))),
    # The last release that was published for CUDA 12.
    Build("1.26.0", 12, (((6, 0), _ANY_LATER),)),
)
_ARM_BUILDS = (Build("1.32.0", 13, (((8, 7), (12, 9)),)),)


@dataclass(frozen=True)
class Plan:
    requirements: tuple[str, ...]
    # What was found and what was chosen, a line each, for the user.
    notes: tuple[str, ...]


def check_kind(kind: str) -> None:
    if kind not in PACKAGES:
        raise SetupError(f"there is no runtime {quoted(kind)}; {choices(kind, PACKAGES)}")


def plan(kind: str, cuda: int | None = None) -> Plan:
    """What to install for a runtime. A major release in `cuda` is taken even if it does not fit here."""
    check_kind(kind)
    if kind == "openvino":
        if cuda is not None:
            raise SetupError("--cuda is for the cuda and tensorrt runtimes; leave it out for openvino")
        return Plan((f"{PACKAGES[kind]}=={_OPENVINO}",), (f"chose {PACKAGES[kind]} {_OPENVINO}",))
    candidates = _candidates(kind, cuda)
    build = candidates[0]
    try:
        driver = find_driver()
    except NoDriverError:
        notes = ["found no NVIDIA driver" + ("" if cuda else "; --cuda chooses the CUDA release")]
    else:
        notes = [f"found {describe(driver)}"]
        try:
            build = _fitting(kind, candidates, driver)
        except SetupError as error:
            if cuda is None:
                raise
            notes.append(f"this runtime will not run on this machine: {error}")
    requirements = [
        f"{PACKAGES[kind]}=={build.version}",
        f"cuda-toolkit[cublas,cudart,cufft,curand,nvjitlink,nvrtc]=={_TOOLKITS[build.cuda]}",
        f"nvidia-cudnn-cu{build.cuda}=={_CUDNN[build.cuda]}",
    ]
    chosen = f"{PACKAGES[kind]} {build.version} for CUDA {build.cuda}"
    if kind == "tensorrt":
        requirements.append(f"tensorrt-cu{build.cuda}-libs=={_TENSORRT}")
        chosen += f" with TensorRT {_TENSORRT}"
    notes.append(f"chose {chosen}, which needs driver {DRIVERS[build.cuda]} or later")
    return Plan(tuple(requirements), tuple(notes))


def fitting_cuda(kind: str, driver: Driver) -> int | None:
    """The major release of CUDA that `plan` chooses for this driver, or None if no build fits."""
    try:
        return _fitting(kind, _candidates(kind, None), driver).cuda
    except SetupError:
        return None


def describe(driver: Driver) -> str:
    gpus = _listed(driver.gpus) or "no GPU" + (f" ({driver.fault})" if driver.fault else "")
    return f"an NVIDIA driver for CUDA {_dotted(driver.cuda)}, with {gpus}"


def _candidates(kind: str, cuda: int | None) -> list[Build]:
    arm = platform.machine().lower() in ("aarch64", "arm64")
    if arm and kind == "tensorrt":
        raise SetupError(
            "onnxruntime-gpu has no TensorRT provider on Arm; use cuda, or give a build with --requirement"
        )
    builds = _ARM_BUILDS if arm else _X86_BUILDS
    if candidates := [build for build in builds if cuda in (None, build.cuda)]:
        return candidates
    known = " or ".join(map(str, sorted({build.cuda for build in builds})))
    raise SetupError(f"there is no build for CUDA {cuda} on {platform.machine()}; give --cuda {known}")


def _fitting(kind: str, candidates: list[Build], driver: Driver) -> Build:
    """The first build that runs on this driver and on every one of its GPUs."""
    if kind == "tensorrt" and (old := [gpu for gpu in driver.gpus if gpu.capability < _TENSORRT_OLDEST_GPU]):
        raise SetupError(
            f"TensorRT needs compute capability {_dotted(_TENSORRT_OLDEST_GPU)} or later, and this machine "
            f"has {_listed(tuple(old))}; use cuda, or hide that GPU with CUDA_VISIBLE_DEVICES"
        )
    with_kernels = [build for build in candidates if all(map(build.runs_on, driver.gpus))]
    if not with_kernels:
        unfit = tuple(gpu for gpu in driver.gpus if not candidates[-1].runs_on(gpu))
        oldest = min(build.kernels[0][0] for build in candidates)
        raise SetupError(
            f"onnxruntime-gpu has no kernels for {_listed(unfit)}, as its oldest are for {_dotted(oldest)}; "
            "hide that GPU with CUDA_VISIBLE_DEVICES, or give another build with --requirement"
        )
    for build in with_kernels:
        if build.cuda <= driver.cuda[0]:
            return build
    needed = min(build.cuda for build in with_kernels)
    raise SetupError(
        f"the NVIDIA driver supports CUDA {_dotted(driver.cuda)}, and onnxruntime-gpu needs CUDA {needed}; "
        f"upgrade to driver {DRIVERS[needed]} or later"
    )


def _listed(gpus: tuple[Gpu, ...]) -> str:
    names = (f"{gpu.name} (compute capability {_dotted(gpu.capability)})" for gpu in gpus)
    return " and ".join(dict.fromkeys(names))


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
