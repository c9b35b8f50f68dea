"""Sound files, as recorders and phones save them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortserve.errors import InvalidInputError, TooLargeError, UnknownFormatError
from ortserve.tasks.common.audio import as_wav, read_windows
from tests.support.media import sound_file, speech


def read(file, most_seconds=60):
    (window,) = read_windows(file, 16_000, 10**7, 10**7, most_seconds)
    return window.samples


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_f32le", 96_000, "5.1"),
        ("wav", "pcm_s24le", 44_100, "stereo"),
        ("flac", "flac", 22_050, "stereo"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ogg", "vorbis", 44_100, "stereo"),
        ("ogg", "libopus", 48_000, "mono"),
        ("ipod", "aac", 44_100, "stereo"),
        ("webm", "libopus", 48_000, "stereo"),
    ],
)
def test_each_format_rate_and_layout_gives_the_same_sound(container, codec, rate, layout):
    def tones(rate):
        return np.sin(2 * np.pi * np.array([[220], [710]]) * np.arange(rate) / rate).sum(0, np.float32) / 8

    samples = read(sound_file(tones(rate), container, codec, rate, layout))
    assert len(samples) == pytest.approx(16_000, abs=800)
    assert np.corrcoef(samples[:15_000], tones(16_000)[:15_000])[0, 1] > 0.97


@given(st.integers(1, 9000), st.integers(1, 3000), st.integers(0, 500))
def test_windows_are_slices_of_the_recording(length, step, overlap):
    step, whole = max(step, length // 50), read(file := as_wav(np.linspace(-1, 1, length), 16_000))
    windows = list(read_windows(file, 16_000, step + overlap, step, 60))
    for index, window in enumerate(windows):
        np.testing.assert_array_equal(window.samples, whole[index * step :][: step + overlap])
        assert (window.is_first, window.is_last) == (index == 0, index * step + step + overlap >= length)
    assert windows[-1].is_last


def test_a_tag_after_the_last_frame_is_no_damage():
    file = sound_file(speech(1), "mp3", "libmp3lame")
    np.testing.assert_array_equal(read(file + b"LYRICSBEGIN" + bytes(300))[:15_000], read(file)[:15_000])


def test_what_is_no_recording_is_refused(tmp_path):
    (tmp_path / "private.wav").write_bytes(file := sound_file(speech(2)))
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/private.wav\n".encode()
    for content in (b"", b"%PDF-1.7", playlist):
        with pytest.raises(UnknownFormatError, match="WAV, FLAC"):
            read(content)
    with pytest.raises(InvalidInputError, match="empty"):
        read(as_wav(np.zeros(0), 16_000))
    with pytest.raises(TooLargeError, match="max_audio_seconds"):
        read(file, most_seconds=1)
