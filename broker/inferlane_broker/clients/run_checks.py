"""Checks on a run as it arrives. The broker counts its bytes, and never reads them."""

from inferlane_broker.capacity.leases import Lease, read_shared
from inferlane_schemas.errors import CODES, INVALID_INPUT, TOO_LARGE, InferenceError, ProtocolError, quoted
from inferlane_schemas.wire import sizes
from inferlane_schemas.wire.client import Run
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Limits, Signature
from inferlane_transport.segments import Segment

_MAX_ERROR_CHARACTERS = 4096
_KEPT_DESCRIPTION_BYTES = 2048


def check_position(run: Run, next_seq: int, ordered: bool) -> None:
    """Raises ProtocolError if the run cannot be the stream's next."""
    if run.seq != next_seq and (ordered or run.seq < next_seq):
        raise ProtocolError(f"expected the run at seq {next_seq}, got {run.seq}")
    if run.end != (run.count == 0) or (run.end and not ordered):
        raise ProtocolError("the run that ends an ordered stream has a count of 0, and no other run has")
    if run.seq + run.count > 2**53:
        raise ProtocolError("seq is too large")
    if run.meta is not None and len(run.meta) != run.count:
        raise ProtocolError(f"a run of {run.count} has {len(run.meta)} metadata entries")


class ContentChecks:
    """One stream's checks. Most runs are like the one before, and then only their sizes are compared."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # The last run that passed: its signature, count and parts' lengths; and the bytes that it came to.
        self._passed: tuple[Signature, int, list[int]] | None = None
        self._size = 0

    def check(
        self, run: Run, parts: Parts, segment: Segment | None, lease: Lease | None
    ) -> tuple[int, Failure | None]:
        """The run's bytes, or why the run will not reach the model. Fills in parts from shared memory."""
        limits = self._limits
        if run.meta and (longest := max(map(len, filter(None, run.meta)), default=0)) > limits.meta_bytes:
            return 0, Failure(TOO_LARGE, f"metadata has {longest} bytes; the limit is {limits.meta_bytes}")
        if error := run.error:
            if error.code not in CODES:
                return 0, Failure(INVALID_INPUT, f"{quoted(error.code)} is not an error code")
            return 0, Failure(error.code, error.message[:_MAX_ERROR_CHARACTERS])
        if run.skip:
            return 0, None
        if run.top and run.detect:
            return 0, Failure(INVALID_INPUT, "a request takes top or detect, not both")
        try:
            if run.offsets is not None:
                _read_shared(run, parts, segment, limits, copy=lease is None)
            if (outline := (run.tensors, run.count, [*map(len, parts)])) != self._passed:
                size = sizes.check_run(run.tensors, run.count, parts, limits)
                self._size = size + (described := sizes.description_bytes(run.tensors))
                # An idle stream is charged for nothing, so it must not keep a long description.
                self._passed = outline if described <= _KEPT_DESCRIPTION_BYTES else None
        except InferenceError as fault:
            return 0, Failure(fault.code, fault.message)
        if run.detect and (classes := run.detect.classes):
            return self._size + sum(64 + len(str(each)) for each in classes), None
        return self._size, None


def _read_shared(run: Run, parts: Parts, segment: Segment | None, limits: Limits, copy: bool) -> None:
    """Without a lease, `copy` is needed: the client may reuse its memory while a worker still reads it."""
    offsets = run.offsets or []
    if not segment or run.count != 1 or len(offsets) != len(parts):
        raise InferenceError(
            INVALID_INPUT, "offsets need an accepted segment, a count of 1, and one for each tensor"
        )
    lengths = sizes.package_sizes(run.tensors, limits)
    sizes.check_request_bytes(sum(filter(None, lengths)), limits)
    read_shared(run.tensors, offsets, parts, segment)
    if copy:
        parts[:] = map(bytes, parts)
