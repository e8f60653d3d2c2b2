"""Depth, range, polarity and transparency of the images that the client decodes, by their specifications."""

import struct
import zlib

import numpy as np
import pytest
from PIL.ExifTags import Base

from inferlane.files import read_inputs
from tests.support.images import distance, prepared

RAMP = np.arange(256)
_EVEN, _ODD = np.rint(RAMP * 4095 / 255).astype(int).reshape(-1, 2).T
TWELVE_BITS = np.stack([_EVEN >> 4, (_EVEN & 15) << 4 | _ODD >> 8, _ODD & 255], 1).astype("u1")
FLOAT, SIGNED = {"SampleFormat": 3}, {"SampleFormat": 2}
WHITE_IS_ZERO = {"PhotometricInterpretation": 0}
DEFLATED, PLANES = {"Compression": 8}, {"PlanarConfiguration": 2}
RGB = {"PhotometricInterpretation": 2, "SamplesPerPixel": 3}


def tiff(samples, **tags):
    """One row of 256 pixels, in the byte order of the samples. A tag of None is left out."""
    order = ">" if samples.dtype.byteorder == ">" else "<"
    data = zlib.compress(samples.tobytes()) if "Compression" in tags else samples.tobytes()
    data += bytes(len(data) % 2)
    defaults = {"ImageWidth": 256, "ImageLength": 1, "BitsPerSample": samples.itemsize * 8}
    defaults |= {"PhotometricInterpretation": 1, "StripOffsets": 8, "StripByteCounts": len(data)}
    entries = sorted((Base[name], value) for name, value in (defaults | tags).items() if value is not None)
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    directory = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in entries)
    return header + data + struct.pack(f"{order}H", len(entries)) + directory + bytes(4)


def read(tmp_path, data):
    (tmp_path / "a.tif").write_bytes(data)
    (item,) = read_inputs(tmp_path)
    return item


RAMPS = {
    "12 bits": tiff(TWELVE_BITS, BitsPerSample=12),
    "12 bits deflated": tiff(TWELVE_BITS, BitsPerSample=12, **DEFLATED),
    "16 bits big-endian": tiff((RAMP * 257).astype(">u2")),
    "32 bits": tiff((RAMP * 0x01010101).astype("<u4")),
    "float": tiff((RAMP / 255).astype("<f4"), **FLOAT),
    "float big-endian": tiff((RAMP / 255).astype(">f4"), **FLOAT),
    "white is zero": tiff((255 - RAMP).astype("u1"), **WHITE_IS_ZERO),
    "white is zero in 16 bits": tiff((65535 - RAMP * 257).astype("<u2"), **WHITE_IS_ZERO),
    "white is zero deflated": tiff((65535 - RAMP * 257).astype("<u2"), **WHITE_IS_ZERO, **DEFLATED),
    "white is zero in floats": tiff((1 - RAMP / 255).astype("<f4"), **FLOAT, **WHITE_IS_ZERO),
    "16-bit colour": tiff((RAMP * 257).repeat(3).astype("<u2"), **RGB),
    "black fading out": tiff(np.uint8([0 * RAMP, 255 - RAMP]).T, SamplesPerPixel=2, ExtraSamples=2),
    "pgm of 10 bits": b"P5 256 1 1023\n" + np.rint(RAMP * 1023 / 255).astype(">u2").tobytes(),
    "pgm of floats": b"Pf 256 1 -1.0\n" + (RAMP / 255).astype("<f4").tobytes(),
}


@pytest.mark.parametrize("form", RAMPS)
def test_a_ramp_runs_from_black_to_white(tmp_path, form):
    pixels = prepared(read(tmp_path, RAMPS[form]).feed)

    assert distance(pixels[0, 0], np.stack([RAMP] * 3, 1)) <= 1


REFUSED = {
    "floats run from 0 to 255": tiff(RAMP.astype("<f4"), **FLOAT),
    "floats run from nan": tiff(np.where(RAMP, RAMP / 255, np.nan).astype("<f4"), **FLOAT),
    "signed integers": tiff((RAMP - 128).astype("<i2"), **SIGNED),
    "holds signed": tiff((RAMP - 128).astype("i1"), **SIGNED),
    "whether 0 is black or white": tiff(RAMP.astype("u1"), PhotometricInterpretation=None),
    "compressed big-endian floats": tiff((RAMP / 255).astype(">f4"), **FLOAT, **DEFLATED),
    "uncompressed planes": tiff((255 - RAMP).astype("u1"), **WHITE_IS_ZERO, **PLANES),
    "another for their alpha": tiff(np.uint8([RAMP, RAMP]), SamplesPerPixel=2, ExtraSamples=2, **PLANES),
    "uncompressed YCbCr": tiff(RAMP.repeat(3).astype("u1"), PhotometricInterpretation=6, SamplesPerPixel=3),
    "inks": tiff(RAMP.repeat(4).astype("u1"), PhotometricInterpretation=5, SamplesPerPixel=4, InkSet=2),
    "layout of its samples": tiff((RAMP / 255).astype("<f8"), **FLOAT),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_samples_without_a_certain_meaning_are_refused(tmp_path, reason):
    assert reason in read(tmp_path, REFUSED[reason]).error
