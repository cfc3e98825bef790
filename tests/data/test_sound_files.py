"""Sound files as people save them, and as they get damaged."""

import tracemalloc

import numpy as np
import pytest

from arctune import InputError
from arctune.data import ReadOptions, open_dataset
from arctune.data.modalities.audio import AudioPreprocessor
from support.sound import RATE, soundfile, speakers, voice


def loaded(path, **more):
    data = open_dataset([path], labelled=False)
    takes = AudioPreprocessor(features="waveform", rate=RATE, **more)
    (clip,) = takes.feeds(data, [0])["waveform"]
    assert takes.lengths(data) == [len(clip)]
    return clip, takes.data_notes(data, None)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "gains", "error"),
    [
        ("a.wav", 8000, "PCM_16", [1], 0.01),
        ("a.wav", 44100, "PCM_24", [1.5, 0.5], 0.01),
        ("a.wav", 96000, "FLOAT", [1] * 6, 0.01),
        ("a.wav", 16000, "PCM_16", [1, -1], 0.01),
        ("a.wav", 16000, "PCM_16", [1, -0.7], 0.01),
        ("a.wav", 16000, "PCM_16", [0, 1], 0.01),
        ("a.wav", 16000, "PCM_U8", [1], 0.2),
        ("a.WAV", 11025, "ULAW", [1], 0.03),
        ("a.flac", 22050, "PCM_16", [1, 1], 0.01),
        ("a.aiff", 32000, "PCM_16", [1], 0.01),
        ("a.mp3", 44100, "MPEG_LAYER_III", [1, 1], 0.1),
        ("a.ogg", 48000, "VORBIS", [1], 0.1),
        ("a.ogg", 48000, "OPUS", [1], 0.1),
    ],
)
def test_any_format_rate_and_channels_give_the_same_clip(
    tmp_path, name, rate, subtype, gains, error
):
    wave, expected = (voice(0, 1, rate=each) * np.hanning(each) for each in (rate, RATE))
    best = {"compression_level": 0} if error == 0.1 else {}
    soundfile.write(tmp_path / name, wave[:, None] * gains, rate, subtype, **best)
    assert np.linalg.norm(loaded(tmp_path / name)[0] - expected) < error * np.linalg.norm(expected)


def test_opposite_channels_with_an_offset_keep_their_sound(tmp_path):
    wave = voice(0)
    soundfile.write(path := tmp_path / "a.wav", np.c_[wave, -wave] + 0.05, RATE, "FLOAT")
    np.testing.assert_allclose(loaded(path)[0], wave + 0.05, atol=1e-6)


def id3(size, footer=False):
    """A tag that holds a cover."""
    cover = b"\0image/jpeg\0\3\0\xff\xd8\xff\xe0" + np.random.default_rng(0).bytes(size)
    sizes = [bytes((len(cover) + n) >> s & 127 for s in (21, 14, 7, 0)) for n in (0, 10)]
    header = bytes([4, 0, 16 * footer]) + sizes[1]
    return b"ID3" + header + b"APIC" + sizes[0] + b"\0\0" + cover + (b"3DI" + header) * footer


def wav_sizes(riff, data):
    return lambda raw: raw[:4] + riff.to_bytes(4, "little") + raw[8:40] + data * 4 + raw[44:]


SAVED_AS = {
    "wrong suffix.wav": lambda raw: raw,
    "piped.wav": wav_sizes(2**32 - 1, b"\xff"),
    "no sizes.wav": wav_sizes(0, b"\0"),
    "never closed.wav": wav_sizes(36, b"\0"),
    "tagged.wav": lambda raw: id3(300) + raw,
    "piped.flac": lambda raw: raw[:22] + bytes(4) + raw[26:],
    "cover.mp3": lambda raw: id3(99_000) + raw + b"TAG" + bytes(125),
    "two tags and padding.mp3": lambda raw: id3(300) + id3(9) + bytes(5000) + raw,
    "footer.mp3": lambda raw: id3(300, footer=True) + raw,
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_tags_and_loose_headers_change_nothing(tmp_path, name):
    soundfile.write(clean := tmp_path / name, voice(0), RATE)
    (saved := tmp_path / "saved.mp3").write_bytes(SAVED_AS[name](clean.read_bytes()))
    assert np.array_equal(loaded(saved)[0], loaded(clean)[0])


def test_the_tags_of_an_empty_wav_are_not_sound(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.zeros(0), RATE)
    tag = id3(5000)
    path.write_bytes(path.read_bytes() + b"id3 " + len(tag).to_bytes(4, "little") + tag)
    with pytest.raises(InputError, match="clip is empty"):
        loaded(path)


def test_an_ogg_needs_no_mark_of_its_end(tmp_path):
    soundfile.write(path := tmp_path / "a.ogg", voice(0, 9), RATE)
    raw = path.read_bytes()
    path.write_bytes(raw[: raw.rindex(b"OggS")])  # whole pages, and no mark of the end
    assert len(loaded(path)[0]) > RATE


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "opus", "aiff"])
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix):
    path, kind = tmp_path / f"cut.{suffix}", ("OPUS", None, "OGG") if suffix == "opus" else ()
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, 3 * RATE), RATE, *kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=rf"cut\.{suffix}: .*cut short"):
        loaded(path)


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        (np.zeros(RATE), "silent"),
        (np.full(RATE, 0.25), "silent"),
        (np.zeros(0), "clip is empty"),
        (voice(0)[:100], "6.2 ms"),
        (np.r_[voice(0), np.nan], "a sample of nan"),
        (voice(0) * 32768, "full scale is 1"),
        (b"", "file is empty"),
        (b"\0\0\0 ftypM4A " * 9, "not WAV, FLAC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_clip_without_sound_is_named_or_skipped(tmp_path, samples, reason):
    path = speakers(tmp_path, 1) / "s1" / "bad.wav"
    if isinstance(samples, bytes):
        path.write_bytes(samples)
    else:
        soundfile.write(path, samples, RATE, "FLOAT")
    with pytest.raises(InputError, match=rf"bad\.wav: .*{reason}"):
        loaded(path)
    data = open_dataset(tmp_path, options=ReadOptions(skip_bad_rows=True))
    assert len(data) == 3 and "bad.wav" in " ".join(data.notes)


def test_a_long_clip_gives_its_first_sound_in_bounded_memory(tmp_path):
    wave = voice(0, 3)
    soundfile.write(path := tmp_path / "long.wav", np.tile(wave, 40), RATE, "FLOAT")
    tracemalloc.start()
    clip, (note,) = loaded(path, seconds=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(clip, wave[: 2 * RATE]) and peak < path.stat().st_size / 5
    assert "cut to 2 s" in note and "long.wav" in note
    soundfile.write(path, np.r_[np.zeros(5 * RATE), wave], RATE, "FLOAT")
    assert np.array_equal(loaded(path, seconds=2)[0], wave[: 2 * RATE])
