"""`inferlane keygen`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from inferlane_schemas.errors import printable


def keygen(
    names: Annotated[
        list[str], Argument(metavar="NAME...", help="For example: broker clients/door workers/gpu1")
    ],
    output: Annotated[Path, Option(metavar="DIR", help="Where the keys go.")] = Path(),
) -> None:
    """Make CURVE key pairs: NAME.key to hand out, and NAME.key_secret to keep."""
    from inferlane_transport.keys import generate

    for name in names:
        public, secret = generate((output / name).parent, (output / name).name)
        print(printable(f"public {public}  secret {secret}"))
