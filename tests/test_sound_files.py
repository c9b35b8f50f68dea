"""Sound files, as recorders and phones save them."""

import io
import wave

import av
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


def note(rate, hertz=220):
    return np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate).astype(np.float32) / 4


def pitch(samples):
    return np.abs(np.fft.rfft(samples, 16_000)).argmax()


@pytest.mark.parametrize(
    ("container", "codec"), [("mp3", "libmp3lame"), ("ogg", "libopus"), ("wav", "pcm_s16le"), ("flac", "flac")]
)
def test_joined_files_give_the_sound_of_each_in_turn(container, codec):
    kinds = [(48_000, "stereo"), (24_000, "mono"), (24_000, "mono")] * 3
    files = [sound_file(note(rate), container, codec, rate, layout) for rate, layout in kinds]
    np.testing.assert_array_equal(read(b"".join(files)), np.concatenate(list(map(read, files))))


def untagged_mp3(rate, layout, hertz=220):
    file = sound_file(note(rate, hertz), "mp3", "libmp3lame", rate, layout)
    return file[file.index(b"\xff") :]


def test_a_stream_may_change_its_rate_and_channels():
    samples = read(untagged_mp3(44_100, "stereo", 220) + untagged_mp3(22_050, "mono", 710))
    assert len(samples) == pytest.approx(16_000, abs=2500)
    assert [pitch(samples[:7000]), pitch(samples[-7000:])] == [220, 710]


def test_cover_pictures_between_joined_mp3s_are_not_decoded():
    tag = b"ID3\3\0\0\0\1\0\0" + np.random.default_rng(0).bytes(2**14)
    file = untagged_mp3(44_100, "stereo")
    np.testing.assert_array_equal(read((tag + file) * 2), np.tile(read(file), 2))


@pytest.mark.parametrize(("channels", "width"), [(3, 2), (9, 2), (9, 1), (16, 4), (65, 2)])
def test_every_channel_of_a_multitrack_recording_is_heard(channels, width):
    tracks = np.zeros((8000, channels))
    tracks[:, -1] = note(16_000) * 2 ** (8 * width - 1)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((channels, width, 16_000, 0, "NONE", ""))
        sound.writeframes(((tracks + 128).astype("u1") if width == 1 else tracks.astype(f"<i{width}")).tobytes())
    np.testing.assert_allclose(read(file.getvalue()) * channels, note(16_000), atol=0.01)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(("defaults", "expected"), [([1], 710), ([0], 220), ([0, 1], 220), ([], 220)])
def test_the_default_track_is_read(container, defaults, expected):
    with av.open(file := io.BytesIO(), "w", container) as out:
        tracks = [out.add_stream("aac", 16_000, layout="mono") for _ in range(2)]
        for index in defaults:
            tracks[index].disposition = av.stream.Disposition.default
        for track, hertz in zip(tracks, (220, 710), strict=True):
            frame = av.AudioFrame.from_ndarray(note(16_000, hertz)[None], "fltp", "mono")
            frame.sample_rate = 16_000
            out.mux([*track.encode(frame), *track.encode()])
    assert pitch(read(file.getvalue())) == expected


def test_the_length_limit_counts_all_joined_files():
    with pytest.raises(TooLargeError, match="max_audio_seconds"):
        read(sound_file(note(16_000)) * 3, most_seconds=1)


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
