"""Keeps a model's description small.

Each status reply and each registration of a worker has the descriptions of all models in one header, so
every model's labels and metadata have a limit.
"""

from collections.abc import Mapping

from inferlane_schemas.arrays.topk import NO_LABELS
from inferlane_schemas.errors import quoted

# ImageNet's 1,000 full names take 23 KB.
MAX_LABEL_BYTES = 32 << 10
# The metadata of an Ultralytics classifier for ImageNet takes 21 KB.
MAX_METADATA_BYTES = 32 << 10
# What msgpack adds to a string that fits these limits, at most.
_STRING_BYTES = 3
_MOST_NAMED = 3


def sendable_labels(labels: tuple[str, ...]) -> tuple[tuple[str, ...], str | None]:
    """All of the labels, or none and a note that says why."""
    if (size := _bytes(*labels)) <= MAX_LABEL_BYTES:
        return labels, None
    reason = f"the {len(labels)} labels take {size} bytes, and the limit is {MAX_LABEL_BYTES}"
    return (), f"{NO_LABELS} are sent to clients: {reason}"


def sendable_metadata(metadata: Mapping[str, str]) -> tuple[tuple[tuple[str, str], ...], str | None]:
    """The metadata, without its largest entries if it is over the limit, and a note that names those."""
    room, left_out = MAX_METADATA_BYTES, []
    for key in sorted(metadata, key=lambda key: _bytes(key, metadata[key])):
        if (room := room - _bytes(key, metadata[key])) < 0:
            left_out.append(key)
    dropped = set(left_out)
    kept = tuple(entry for entry in metadata.items() if entry[0] not in dropped)
    if not left_out:
        return kept, None
    named = ", ".join(map(quoted, left_out[:_MOST_NAMED]))
    more = f" and {len(left_out) - _MOST_NAMED} more" if len(left_out) > _MOST_NAMED else ""
    return kept, f"clients are sent at most {MAX_METADATA_BYTES} bytes of metadata, so not {named}{more}"


def _bytes(*texts: str) -> int:
    return sum(len(text.encode()) + _STRING_BYTES for text in texts)
