"""Audio files for tests. WAV files are written without FFmpeg, so they are independent of the reader."""

import struct

import av
import numpy as np

_GUID_TAIL = bytes.fromhex("000000001000800000aa00389b71")


def tone(seconds, rate=16000, hertz=440.0):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_wav(path, samples, rate=16000, kind="f32", channel_mask=None):
    """`samples` is [time] or [time, channels]. A `channel_mask` makes the file WAVE_FORMAT_EXTENSIBLE."""
    samples = np.asarray(samples, np.float64)
    channels, bits = samples.shape[1] if samples.ndim > 1 else 1, int(kind[1:])
    if kind[0] == "f":
        tag, data = 3, samples.astype(f"<f{bits // 8}").tobytes()
    else:
        numbers = np.round(samples * 2 ** (bits - 1)).astype("<i8").ravel() + 128 * (kind == "u8")
        tag, data = 1, numbers.view(np.uint8).reshape(-1, 8)[:, : bits // 8].tobytes()
    block = channels * bits // 8
    layout = struct.pack("<HIIHH", channels, rate, rate * block, block, bits)
    if channel_mask is None:
        form = struct.pack("<H", tag) + layout
    else:
        form = b"\xfe\xff" + layout + struct.pack("<HHIH", 22, bits, channel_mask, tag) + _GUID_TAIL
    parts = {b"fmt ": form, b"data": data}
    body = b"WAVE" + b"".join(name + struct.pack("<I", len(part)) + part for name, part in parts.items())
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    return path


def encode(path, samples, codec, rate=16000, picture=None, start_s=0.0, hole=None):
    """Mono `samples`, beside a `picture` that is "cover" or "video".

    The packets that start within `hole`, a pair of times, are left out.
    """
    with av.open(str(path), "w", format="mp4" if path.suffix == ".m4a" else None) as container:
        sound = container.add_stream(codec, rate=rate, layout="mono")
        if picture:
            video = container.add_stream("png" if picture == "cover" else "mpeg4", 25, width=32, height=16)
            if picture == "cover":
                video.pix_fmt, video.disposition = "rgb24", av.stream.Disposition.attached_pic.value
            black = av.VideoFrame.from_ndarray(np.zeros((16, 32, 3), np.uint8), format="rgb24")
            container.mux([*video.encode(black), *video.encode()])
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, round(start_s * rate)
        for packet in [*sound.encode(frame), *sound.encode()]:
            if not (hole and packet.size and hole[0] <= packet.pts * packet.time_base < hole[1]):
                container.mux(packet)
    return path
