"""Frames through packing and preparation, with no service in between."""

import io

import numpy as np
from onnx import helper

from inferlane_schemas.arrays.inputs import pack_value
from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.images.preparer import ImagePreparer
from tests.support.graphs import load, parse

OWN_SIZE = ("N", "H", "W", 3)


def planned(value, shape=OWN_SIZE, dtype="uint8", **config):
    port = Port("x", dtype, shape)
    spec, payload = pack_value("x", value, port)
    return ImagePreparer(port, ImageConfig(**config) if config else None, spec), payload


def prepared(value, shape=OWN_SIZE, dtype="uint8", **config):
    """By default, each row's RGB pixels as they are."""
    preparer, payload = planned(value, shape, dtype, **config)
    out = np.full(preparer.shape_of(payload), 77, preparer.dtype)
    preparer.write(payload, out)
    return out


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def distance(a, b):
    """The largest difference, in levels."""
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).max()


def saved(image, format, **options):
    """A Pillow image as a file's bytes."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def served_with(folder, declared="float[N,3,H,W]", metadata=None, name="pixel_values", **config):
    """A model that returns its input, loaded from beside whatever `folder` holds."""
    model = parse(f"({declared} {name}) => ({declared} y) {{ y = Identity({name}) }}")
    helper.set_model_props(model, metadata or {})
    return ModelReplica(load(model, folder, **config))


def served_frames(replica, value):
    """The tensor that a loaded model makes of a frame, or of a list of them."""
    spec, payload = pack_value("", value, None)
    preparer = replica.image_preparer(spec)
    out = np.empty(preparer.shape_of(payload), preparer.dtype)
    preparer.write(payload, out)
    return out
