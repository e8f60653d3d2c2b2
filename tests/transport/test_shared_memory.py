import fcntl
import os
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from inferlane_schemas.wire.common import SegmentRef
from inferlane_transport import shared_memory
from inferlane_transport.segments import HEADER_BYTES
from inferlane_transport.shared_memory import attach, create
from tests.support.service import Process

pytestmark = pytest.mark.skipif(not shared_memory.SUPPORTED, reason="shared memory needs Linux")


@pytest.fixture
def segment():
    return create(8192)


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_a_reader_sees_later_writes_and_cannot_write(segment):
    reader = attach(segment.ref)
    segment.view[HEADER_BYTES : HEADER_BYTES + 3] = b"abc"

    assert reader.read(HEADER_BYTES, 3) == b"abc" and reader.view.readonly


def test_reads_stay_between_the_header_and_the_end(segment):
    assert len(segment.read(HEADER_BYTES, 8192)) == 8192
    for offset, size in ((0, 1), (-1, 1), (HEADER_BYTES - 1, 1), (HEADER_BYTES, 8193), (1 << 62, 1)):
        assert segment.read(offset, size) is None


def test_the_space_is_reserved_and_cannot_be_taken_away(segment):
    assert os.fstat(segment.ref.fd).st_blocks * 512 >= HEADER_BYTES + 8192
    with pytest.raises(PermissionError):
        os.ftruncate(segment.ref.fd, 0)


def test_a_segment_outlives_its_maker_and_can_be_passed_on():
    source = """if True:
        import sys; from inferlane_transport.shared_memory import create
        segment = create(4096); segment.view[4096:4100] = b"kept"
        print(segment.ref.fd, segment.ref.secret, flush=True); sys.stdin.read()"""
    with Process(source, command=[sys.executable, "-c"]) as maker:
        fd, secret = maker.expect(r"(\d+) (\w{32})\n").groups()
        held = attach(ref := SegmentRef(maker.pid, int(fd), secret))

    assert attach(ref) is None
    assert attach(held.ref).read(HEADER_BYTES, 4) == b"kept"


def test_another_secret_opens_nothing(segment):
    assert attach(replace(segment.ref, secret=create(0).ref.secret)) is None


def test_a_file_a_pipe_or_a_closed_descriptor_is_not_a_segment(segment, tmp_path):
    (tmp_path / "copy").write_bytes(segment.view)
    os.mkfifo(tmp_path / "pipe")
    for name in ("copy", "pipe"):
        fd = os.open(tmp_path / name, os.O_RDONLY | os.O_NONBLOCK)
        assert attach(replace(segment.ref, fd=fd)) is None
        os.close(fd)
    assert attach(replace(segment.ref, fd=1 << 20)) is None


@pytest.mark.parametrize("fault", [None, "name", "unsealed", "sparse"])
def test_memory_made_by_hand_must_be_named_sealed_and_reserved(segment, fault):
    with os.fdopen(
        os.memfd_create("other" if fault == "name" else "inferlane", os.MFD_ALLOW_SEALING), "wb", 0
    ) as file:
        file.write(segment.view)
        if fault == "sparse":
            file.truncate(64 << 20)
        if fault != "unsealed":
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)

        assert (attach(replace(segment.ref, fd=file.fileno())) is None) == bool(fault)


def test_no_descriptor_is_left_open(segment):
    before = descriptors()
    assert attach(segment.ref) and create(4096)
    assert not attach(replace(segment.ref, secret="wrong"))

    assert descriptors() <= before
