"""Coverage-guided fuzzing of the decoders, and of the broker behind them. Run by `make fuzz`.

An input is a series of messages, each a byte that names its sender and then its frames. Arguments go to
libFuzzer; give the file of a finding to run it again.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["inferlane_schemas", "inferlane_broker"]):
    from inferlane_schemas.errors import ProtocolError
    from inferlane_schemas.wire import codec
    from inferlane_schemas.wire.common import Limits
    from tests.support.hostile_messages import CLIENT_MESSAGES, FROM_BROKER, WORKER_MESSAGES, assail

NEXT_MESSAGE, NEXT_FRAME = b"\xc1\xc1", b"\xc1|"
_TO_BROKER = (codec.from_client(Limits()), codec.from_worker())


def try_input(data):
    readable = []
    for part in data.split(NEXT_MESSAGE):
        from_worker, parts = part[:1] == b"w", [codec.TAG, *part[1:].split(NEXT_FRAME)]
        with suppress(ProtocolError):
            FROM_BROKER[from_worker].decode(parts)
        with suppress(ProtocolError):
            _TO_BROKER[from_worker].decode(parts)
            readable.append((from_worker, parts))
    if readable:
        assail(readable)


def write_seeds(folder):
    seeds = [b"c" + NEXT_FRAME.join(parts[1:]) for parts in CLIENT_MESSAGES]
    seeds += [b"w" + NEXT_FRAME.join(parts[1:]) for parts in WORKER_MESSAGES]
    for number, seed in enumerate([*seeds, NEXT_MESSAGE.join(seeds), NEXT_MESSAGE.join(reversed(seeds))]):
        Path(folder, str(number)).write_bytes(seed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        write_seeds(corpus)
        replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
        atheris.Setup(sys.argv if replaying else [*sys.argv, corpus], try_input)
        atheris.Fuzz()
