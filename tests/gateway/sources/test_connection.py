"""One connection to a camera."""

import gc
import weakref

import pytest

from inferlane_gateway.sources import connection
from inferlane_gateway.sources.connection import Connection, opened_source
from tests.support.cameras import write_video


def test_a_camera_that_falls_silent_leaves_no_decoder_for_the_garbage_collector(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "SILENT_S", 0)
    write_video(path := tmp_path / "door.mp4")

    def play():
        with opened_source(path) as container, Connection(container, path) as playing:
            made.append(weakref.ref(playing))
            list(playing.packets())

    made = []
    gc.disable()
    try:
        with pytest.raises(ValueError, match="no video came"):
            play()
        assert made[0]() is None
    finally:
        gc.enable()
