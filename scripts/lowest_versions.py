"""Prints pip constraints that hold each of Inferlane's dependencies at its lower bound in pyproject.toml.

The test tools keep their versions from constraints.txt. What the dependencies need in their turn is
left to pip, because the newest versions in constraints.txt may not suit an old dependency.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
TOOL_EXTRAS = ("test", "dev", "docs", "fuzz", "external")


def lowest_pin(requirement: Requirement) -> str:
    bounds = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
    if not bounds:
        sys.exit(
            f"{requirement} has no lower bound in pyproject.toml; add >= and the first version that works"
        )
    return f"{requirement.name}=={bounds[0]}"


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = [text for extra, texts in extras.items() if extra not in TOOL_EXTRAS for text in texts]
    for requirement in map(Requirement, project["dependencies"] + optional):
        if requirement.name != project["name"]:
            print(lowest_pin(requirement))
    tools = {canonicalize_name(Requirement(text).name) for text in extras["test"]}
    for pin in (ROOT / "constraints.txt").read_text().splitlines():
        if canonicalize_name(Requirement(pin).name) in tools:
            print(pin)


if __name__ == "__main__":
    main()
