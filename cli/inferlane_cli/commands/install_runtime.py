"""`inferlane install-runtime`."""

from typing import Annotated

from typer import Argument, Option


def install_runtime(
    kind: Annotated[str, Argument(metavar="cuda|tensorrt|openvino")],
    cuda: Annotated[
        int | None,
        Option(metavar="12|13", help="The CUDA release to install for, whatever this machine's driver."),
    ] = None,
    requirement: Annotated[
        list[str] | None,
        Option(metavar="SPEC", help="A requirement or a wheel to install in place of all pins. Repeatable."),
    ] = None,
) -> None:
    """Install onnxruntime for another device, beside the CPU one."""
    from inferlane_schemas.errors import SetupError
    from inferlane_worker.devices.builds import plan
    from inferlane_worker.devices.runtimes import install

    if requirement and cuda is not None:
        raise SetupError(
            "--cuda chooses among the pinned builds, which --requirement replaces; give only one"
        )
    if not requirement:
        chosen = plan(kind, cuda)
        print(*chosen.notes, sep="\n", flush=True)
        requirement = list(chosen.requirements)
    print(f"installed in {install(kind, *requirement)}")
