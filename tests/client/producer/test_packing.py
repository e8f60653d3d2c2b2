import tracemalloc
from itertools import product

import numpy as np
import pytest

from inferlane import Frame
from inferlane._producer.packing import Packer
from inferlane_schemas.arrays.inputs import pack_value
from inferlane_schemas.arrays.tensors import unpack
from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.common import Limits
from inferlane_schemas.wire.images import Box, Crop, image_rows
from inferlane_schemas.wire.model_info import Port
from inferlane_transport.arena import Arena
from tests.simulation.memory import Memory


def camera(width=1920, height=1080, **options):
    return Frame.from_buffer(bytes(2048 * 1088 * 3 // 2), "nv12", width, height, stride=2048, **options)


@pytest.mark.parametrize(
    ("item", "declared", "batch"),
    [
        ((1, 3, 4, 4), None, (2, 3, 4, 4)),
        ((1, 5), None, (2, 5)),
        ((5,), None, (2, 5)),
        ((1,), None, (2, 1)),
        ((1, 4, 4), None, (2, 1, 4, 4)),
        ((4, 4, 3), None, (2, 4, 4, 3)),
        ((1, 4, 4), ("N", 4, 4), (2, 4, 4)),
        ((1, 5), ("N", 1, 5), (2, 1, 5)),
        ((0, 5), ("N", 5), (0, 5)),
        ((), ("N",), (2,)),
    ],
)
@pytest.mark.parametrize("dtype", ["<f4", ">i2", "U2"])
def test_a_list_of_arrays_is_one_batch(item, declared, batch, dtype):
    values = np.arange(np.prod(batch)).reshape(2, *item).astype(dtype)
    port = declared and Port("x", "float32", declared)

    spec, payload = pack_value("x", [values[0, ...], values[1, ...]], port)

    assert spec.shape == batch
    assert unpack(spec, 1, payload)[0].tolist() == values.reshape(batch).tolist()


def test_plain_lists_are_arrays_and_an_empty_one_has_no_rows():
    assert pack_value("x", [[1.0, 2.0]], None)[0].shape == (1, 2)
    spec, payload = pack_value("x", [], Port("x", "float32", ("N", 3, 8, 8)))
    assert (spec.dtype, spec.shape, payload) == ("float32", (0, 3, 8, 8), b"")


@pytest.mark.parametrize(
    ("items", "text"),
    [
        ([np.zeros(3), np.zeros(3), np.zeros(4)], r"item 2 is float64 \[4\]; item 0 is float64 \[3\]"),
        ([np.zeros(3), np.zeros(3, np.int8)], "item 1 is int8"),
        ([np.zeros(3), None], "item 1 is of type NoneType"),
        ([camera(), camera(1280, 720)], "item 1 is nv12 1280x720"),
        ([camera(), camera(matrix="bt709")], "item 1 is .* bt709"),
        ([camera(), np.zeros(3)], "item 1 is of type ndarray"),
        ([[camera()]], "item 0 .* do not nest"),
    ],
)
def test_a_mismatch_names_the_item(items, text):
    with pytest.raises(InferenceError, match=f'invalid_input: input "x": {text}'):
        pack_value("x", items, None)


def test_a_single_crop_sends_only_its_pixels():
    spec, payload = pack_value("x", camera().crop(101, 51, 9, 5), None)

    assert spec.image.window == Box(100, 50, 10, 6)
    assert spec.shape == (len(payload),) == (10 * 6 * 3 // 2,)


def test_many_crops_of_a_frame_send_its_pixels_once():
    frame = camera()

    spec, payload = pack_value("x", [frame.crop(x, 0, 1000, 1080) for x in range(920, -1, -40)], None)

    assert len(payload) == 1920 * 1080 * 3 // 2
    assert image_rows(spec.image) == 24
    assert spec.image.crops[0] == Crop(0, Box(920, 0, 1000, 1080))


def test_equally_described_frames_have_equal_specs():
    assert len({pack_value("x", camera().crop(1, 1, 9, 9), None)[0] for _ in range(2)}) == 1


@pytest.mark.parametrize("value", [camera(), camera(2048), [np.ones((900, 900)).T] * 2, [np.ones(10**6)] * 2])
def test_packing_copies_once(value):
    tracemalloc.start()
    try:
        _, payload = pack_value("x", value, None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert type(payload) is bytes
    assert peak < 1.1 * len(payload)


def test_a_frame_packs_the_same_whatever_came_before_it():
    def noise(seed, width=640, **options):
        data = np.random.default_rng(seed).bytes(1024 * 720)
        return Frame.from_buffer(data, "nv12", width, 480, stride=1024, **options)

    batch = Frame.gray(np.ones((2, 480, 640, 1), np.uint8))
    feeds = [
        noise(0),
        noise(1),
        noise(2, 642),
        noise(3, matrix="bt709"),
        noise(4).crop(2, 2, 600, 400),
        batch,
    ]
    feeds += [[noise(5)], {"x": noise(6)}, {"x": noise(7)}, {"y": noise(8)}, {"x": noise(9), "y": noise(9)}]
    feeds += [np.ones(640 * 720, np.uint8)]
    for before, feed in product(feeds, repeat=2):
        (arena := Arena(4 << 20, Memory().create)).offer()
        packer, fresh = Packer(), Packer()
        earlier = packer.pack(before, Limits(), (), arena.take)
        kept = list(map(bytes, earlier))
        assert packer.pack(feed, Limits(), (), arena.take) == fresh.pack(feed, Limits(), (), arena.take)
        assert (packer.tensors, packer.size, len(packer.slots)) == (
            fresh.tensors,
            fresh.size,
            len(fresh.slots),
        )
        assert earlier == kept
