"""`inferlane install-runtime`."""

from typing import Annotated

from typer import Argument, Option


def install_runtime(
    kind: Annotated[str, Argument(metavar="cuda|openvino")],
    requirement: Annotated[
        str | None, Option(metavar="SPEC", help="Another version, or a wheel's path.")
    ] = None,
) -> None:
    """Install onnxruntime for another device, beside the CPU one."""
    from inferlane_worker.devices.runtimes import install

    print(f"installed in {install(kind, requirement)}")
