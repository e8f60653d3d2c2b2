"""Tells users when this CPU has bfloat16 arithmetic, which only OpenVINO uses."""

from contextlib import suppress
from pathlib import Path

from inferlane_worker.devices import runtimes

_FLAGS = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 BF16"}


def bf16_advice(command: str, cpu_info: Path = Path("/proc/cpuinfo")) -> str | None:
    """`command` is what to try. None if the CPU lacks that arithmetic, or does not say."""
    with suppress(OSError):
        flags = set(cpu_info.read_text().split())
        for flag, name in _FLAGS.items():
            if flag in flags:
                first = (
                    "" if runtimes.installed("openvino") else "run `inferlane install-runtime openvino`, and "
                )
                return f"this CPU has {name}, and may run it faster in bf16: {first}{command}"
    return None
