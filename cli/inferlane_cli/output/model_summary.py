"""A model's ports, labels and batching, as the lines that `status` and `check` both print."""

from typing import Any

from inferlane_schemas.errors import printable, quoted
from inferlane_schemas.wire.sizes import describe

_SHOWN_LABELS = 2


def describe_model(info: dict[str, Any]) -> list[str]:
    lines = [
        f"  {kind:<8}{printable(port['name'])}: {describe(port['dtype'], port['shape'])}"
        + (" (optional)" if port["optional"] else " (a list)" if port["listed"] else "")
        for kind in ("input", "output")
        for port in info[f"{kind}s"]
    ]
    for each in info.get("preparations", ()):
        how = (
            f"refused: {each['refusal']}"
            if each.get("refusal")
            else f"{each['steps']}; from {each['origin']}"
        )
        lines.append(printable(f"  {'frames':<8}{each['input']}: {how}"))
    if labels := info.get("labels"):
        first = ", ".join(map(quoted, labels[:_SHOWN_LABELS])) + ", ..." * (len(labels) > _SHOWN_LABELS)
        lines.append(f"  {'labels':<8}{len(labels)}: {first}")
    lines += [printable(f"  {'note':<8}{note}") for note in info.get("notes", ())]
    verdict = f"batched, up to {info['max_batch']} rows" if info["batched"] else "unbatched"
    return [*lines, f"  {verdict}: {printable(info['batching_reason'])}"]
