"""Which samples, in which chunks, at what time, and what damage costs."""

import sys
import tracemalloc

import av
import numpy as np
import pytest

from inferlane.files import read_inputs
from tests.support.audio import encode, tone, write_wav

# Every sample format holds these values exactly.
STEPS = np.arange(-128, 128) / 128
# A sweep matches itself at no other offset, so it shows a delay of a single sample.
SWEEP = 0.5 * np.sin(2 * np.pi * 1000 * (np.arange(32000) / 16000) ** 2)


def samples_of(path, **options):
    (item,) = read_inputs(path, **options)
    assert item.error is None and item.end_segment
    assert item.feed.dtype == np.float32 and len(item.feed) == 1
    return item.feed[0]


def error_of(path, **options):
    (item,) = read_inputs(path, **options)
    assert item.feed is None
    return item.error


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("channel_mask", [None, 4])
@pytest.mark.parametrize("kind", ["u8", "s16", "s24", "s32", "f32", "f64"])
def test_every_kind_of_wav_gives_the_same_values(tmp_path, kind, channel_mask):
    path = write_wav(tmp_path / "a.WAV", STEPS, kind=kind, channel_mask=channel_mask)
    assert samples_of(path).tolist() == STEPS.tolist()


@pytest.mark.parametrize(("channels", "channel_mask"), [(2, None), (3, None), (6, 0x3F), (8, 0x63F), (16, 0)])
@pytest.mark.parametrize("rate", [16000, 48000])
def test_channels_are_averaged(tmp_path, channels, channel_mask, rate):
    gains = np.random.default_rng(0).uniform(size=channels)
    path = write_wav(tmp_path / "a.wav", tone(0.1, rate)[:, None] * gains, rate, "s16", channel_mask)
    assert np.abs(samples_of(path, sample_rate=16000) - gains.mean() * tone(0.1))[20:-20].max() < 1e-3


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 96000])
def test_resampling_keeps_the_length_and_the_phase(tmp_path, rate):
    samples = samples_of(write_wav(tmp_path / "a.wav", tone(1, rate), rate), sample_rate=16000)
    assert len(samples) == 16000
    assert np.abs(samples - tone(1))[40:-40].max() < 1e-3


def test_resampling_removes_what_the_new_rate_cannot_hold(tmp_path):
    path = write_wav(tmp_path / "a.wav", tone(1, 48000, hertz=12000), 48000)
    assert rms(samples_of(path, sample_rate=16000)[40:-40]) < 1e-3
    assert len(samples_of(path)) == 48000


@pytest.mark.parametrize(
    ("name", "codec", "picture"),
    [
        ("a.flac", "flac", None),
        ("a.AIFF", "pcm_s16be", None),
        ("a.mp3", "libmp3lame", None),
        ("a.Mp3", "libmp3lame", "cover"),
        ("a.opus", "libopus", None),
        ("a.ogg", "libopus", None),
        ("a.m4a", "aac", None),
        ("a.m4a", "aac", "cover"),
    ],
)
def test_encoded_files_start_at_their_first_sample(tmp_path, warnings, name, codec, picture):
    encode(tmp_path / name, SWEEP, codec, picture=picture)

    (item,) = read_inputs(tmp_path, sample_rate=16000)

    assert item.pts == 0 and not warnings
    # AAC fills up its last packet.
    assert 0 <= item.feed.size - len(SWEEP) <= 1024 * (codec == "aac")
    assert rms(item.feed[0, : len(SWEEP)] - SWEEP) < 0.05 < rms(SWEEP[1:] - SWEEP[:-1])


@pytest.mark.parametrize(("length", "count"), [(1, 1), (511, 1), (512, 1), (513, 2), (10240, 20), (9999, 20)])
def test_chunks_lose_no_sample_and_only_a_files_last_ends_the_segment(tmp_path, length, count):
    for name in ("a.wav", "b.wav"):
        write_wav(tmp_path / name, SWEEP[-length:])

    items = list(read_inputs(tmp_path, chunk=512))

    assert [item.source for item in items] == [f"{tmp_path}/{f}.wav#{n}" for f in "ab" for n in range(count)]
    assert [item.pts for item in items] == pytest.approx([0.032 * n for n in range(count)] * 2)
    assert [item.end_segment for item in items] == ([False] * (count - 1) + [True]) * 2
    expected = np.pad(np.float32(SWEEP[-length:]), (0, 512 * count - length)).reshape(count, 1, 512)
    np.testing.assert_array_equal([item.feed for item in items], [*expected, *expected], strict=True)


def test_a_videos_sound_is_read_on_request_and_on_its_frames_clock(tmp_path):
    path = encode(tmp_path / "a.mkv", SWEEP, "flac", picture="video", start_s=0.5)

    (frame,) = read_inputs(path)
    chunks = list(read_inputs(path, chunk=16000))

    assert frame.pts == 0 and not isinstance(frame.feed, np.ndarray)
    assert [chunk.pts for chunk in chunks] == [0.5, 1.5]
    assert np.abs(np.hstack([chunk.feed for chunk in chunks]) - SWEEP).max() < 1e-4


def test_a_hole_in_the_timestamps_becomes_silence(tmp_path):
    samples = samples_of(encode(tmp_path / "a.mka", SWEEP, "flac", hole=(0.5, 1.2)))
    assert len(samples) == len(SWEEP) and not samples[10000:19000].any()
    assert np.abs(samples - SWEEP)[np.r_[:8000, 21000:32000]].max() < 1e-4


def test_joined_recordings_may_differ_in_rate(tmp_path):
    parts = [encode(tmp_path / f"{rate}.aac", tone(1, rate), "aac", rate) for rate in (16000, 48000)]
    (path := tmp_path / "both.aac").write_bytes(b"".join(part.read_bytes() for part in parts))

    samples = samples_of(path)

    assert len(samples) == pytest.approx(32000, abs=3000)
    assert np.abs(np.fft.rfft(samples[-9000:-1000])).argmax() == 440 / 2


def test_a_damaged_packet_is_reported_and_the_sound_after_it_keeps_its_time(tmp_path):
    path = encode(tmp_path / "a.m4a", SWEEP, "alac")
    with av.open(str(path)) as container:
        at, size = [(packet.pos, packet.size) for packet in container.demux()][2]
    data = path.read_bytes()
    path.write_bytes(data[:at] + b"\xaa" * size + data[at + size :])

    damage, whole = read_inputs(path)

    assert damage.error == "the audio is damaged at 0.512 s: 1 packet could not be decoded"
    expected = SWEEP.copy()
    expected[2 * 4096 : 3 * 4096] = 0
    assert np.abs(whole.feed[0] - expected).max() < 1e-4


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame")])
def test_a_file_that_is_cut_short_gives_what_it_has_and_a_warning(tmp_path, warnings, name, codec):
    data = (path := encode(tmp_path / name, SWEEP, codec)).read_bytes()
    path.write_bytes(data[: len(data) // 4 * 2])

    samples = samples_of(path)

    assert 13000 < len(samples) < 17000 and rms(samples[:13000] - SWEEP[:13000]) < 0.05
    assert len(warnings) == 1 and "cut short" in warnings[0]


def test_files_without_sound_are_refused(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("not found\n" * 100)
    with av.open(str(tmp_path / "mute.mp4"), "w") as container:
        video = container.add_stream("mpeg4", 25, width=32, height=16)
        container.mux([*video.encode(av.VideoFrame(32, 16, "yuv420p")), *video.encode()])

    assert error_of(tmp_path / "empty.wav") == "the audio file is empty"
    assert error_of(write_wav(tmp_path / "header.wav", []), chunk=512) == "the audio has no samples"
    assert "too short to resample" in error_of(write_wav(tmp_path / "click.wav", [0.5]), sample_rate=8000)
    assert error_of(tmp_path / "text.mp3").startswith("cannot decode the audio: ")
    assert error_of(tmp_path / "mute.mp4", chunk=512) == "the file has no sound"
    assert "to read its sound" in error_of(encode(tmp_path / "sound.mp4", SWEEP, "aac"))


def test_samples_beyond_full_scale_are_clipped(tmp_path, warnings):
    assert samples_of(write_wav(tmp_path / "a.wav", [1.2, -1.2, 0.5])).tolist() == [1, -1, 0.5]
    assert not warnings
    assert samples_of(write_wav(tmp_path / "a.wav", [32767, -9, 0])).tolist() == [1, -1, 0]
    assert len(warnings) == 1 and "samples reach 32767" in warnings[0]


def test_a_file_that_fails_midway_still_ends_its_segment(tmp_path):
    *chunks, failure = read_inputs(write_wav(tmp_path / "a.wav", [*SWEEP, np.nan, *SWEEP]), chunk=500)

    assert "NaN" in failure.error
    assert [chunk.end_segment for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_a_whole_file_past_the_limit_is_refused(tmp_path):
    wav = write_wav(tmp_path / "a.wav", [np.nan, *SWEEP])
    # Decoding would find the NaN first, so the header's length alone has refused this file.
    assert "holds 1 s at 16000 Hz; give a chunk size" in error_of(wav, max_bytes=64000)
    assert "NaN" in error_of(wav, max_bytes=4 * 32001)
    assert "too long" in error_of(encode(tmp_path / "no-length.aac", SWEEP, "aac"), max_bytes=64000)


def test_memory_stays_flat_through_a_long_file(tmp_path):
    path = write_wav(tmp_path / "a.wav", np.zeros(120 * 16000), kind="u8")
    next(read_inputs(path, chunk=16000))
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_inputs(path, chunk=16000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 120 and peak < 1e6


def test_audio_options_leave_out_other_files_of_a_folder_and_refuse_those_named(tmp_path, warnings):
    write_wav(tmp_path / "a.wav", STEPS)
    write_wav(tmp_path / "b.recording", STEPS)
    np.save(tmp_path / "c.npy", STEPS)

    assert len(samples_of(tmp_path, chunk=256)) == len(samples_of(tmp_path / "b.recording", chunk=256)) == 256
    assert len(warnings) == 1 and "leaving out 2 files" in warnings[0]
    assert "is for audio" in error_of(tmp_path / "c.npy", sample_rate=16000)


@pytest.mark.parametrize(
    ("name", "value"),
    [("chunk", 0), ("chunk", -1), ("chunk", 0.5), ("chunk", 2**40), ("sample_rate", 0), ("sample_rate", 16)],
)
def test_bad_options_are_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a whole number from .* got {value}"):
        next(read_inputs("a.wav", **{name: value}))


def test_without_pyav_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    for module in ("_audio", "_audio_track"):
        monkeypatch.delitem(sys.modules, f"inferlane.files.{module}", raising=False)
    assert "reading audio needs the vision extra" in error_of(write_wav(tmp_path / "a.wav", STEPS))
