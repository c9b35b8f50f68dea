"""Finds the sound files inside one that was made by joining them, as `cat` and recorders of streams do.

FFmpeg reads only the first of several WAVs, fails on an Ogg whose format changes, plays a second FLAC at the first
one's rate, and decodes an MP3's tags as sound.
"""

import re
from collections.abc import Iterator
from itertools import chain, pairwise

from ortserve.errors import TooLargeError

_MOST_PARTS = 10_000
_ID3_TAG = re.compile(rb"ID3[\x02-\x04]\0.([\0-\x7f]{4})", re.DOTALL)
_MPEG_FRAME = re.compile(rb"\0{0,4096}+\xff[\xe0-\xff]")
_FLAC_HEADER = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_OGG_FIRST_PAGE = re.compile(rb"OggS\0\x02\0{8}")
_OGG_LATER_PAGE = re.compile(rb"OggS\0[\0\x01\x04\x05]")


def parts_of(data: bytes) -> Iterator[bytes]:
    """Yields each of the files that were joined into `data`, or `data` itself if it is a single file."""
    for count, (start, end) in enumerate(pairwise(chain([0], _later_starts(data), [len(data)])), 1):
        if count > _MOST_PARTS:
            raise TooLargeError(f"the recording is joined from more than {_MOST_PARTS} files; encode it as one")
        yield data[start:end]


def _later_starts(data: bytes) -> Iterator[int]:
    if data.startswith(b"RIFF"):
        return _later_wavs(data)
    if data.startswith(b"fLaC"):
        return (header.start() for header in _FLAC_HEADER.finditer(data, 1))
    if data.startswith(b"OggS"):
        return _later_oggs(data)
    return _later_mp3s(data) if _ID3_TAG.match(data) or _MPEG_FRAME.match(data) else iter(())


def _later_wavs(data: bytes) -> Iterator[int]:
    start = 0
    while True:
        end = start + 8 + int.from_bytes(data[start + 4 : start + 8], "little")
        start = data.find(b"RIFF", end, end + 5)  # one byte may pad an odd size
        if start < 0:
            return
        yield start


def _later_oggs(data: bytes) -> Iterator[int]:
    """The first pages of all of a file's tracks come before any other page."""
    start = 0
    while (later := _OGG_LATER_PAGE.search(data, start)) and (first := _OGG_FIRST_PAGE.search(data, later.end())):
        start = first.start()
        yield start


def _later_mp3s(data: bytes) -> Iterator[int]:
    """Yields where each later MP3 starts: at an ID3 tag that has audio frames before and after it."""
    position = 0
    has_sound = bool(_MPEG_FRAME.match(data))
    while tag := _ID3_TAG.search(data, position):
        end = tag.end() + sum(byte << shift for byte, shift in zip(tag[1], (21, 14, 7, 0), strict=True))
        if _MPEG_FRAME.match(data, end):
            if has_sound:
                yield tag.start()
            has_sound = True
            position = end
        else:
            position = tag.end()
