"""Images and sounds to check a model on: generated ones, and those in the user's `samples` folder."""

import io
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ortserve.builder.sample_files import shuffled
from ortserve.builder.samples import SAMPLES_AS_PROBES
from ortserve.errors import RequestError, SourceError, UnknownFormatError
from ortserve.tasks.common.image import open_upright_rgb

Opened = TypeVar("Opened")

_MOST_FILES = 400
_IMAGE_SIZES = ((320, 240), (201, 333), (97, 96))
VARYING_SIZES = ((320, 240), (320, 240), (130, 333))  # two of one size, to try batching; and one that is very tall
_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410))  # formants, Hz


def probe_images(samples: Path | None, sizes: Sequence[tuple[int, int]] = _IMAGE_SIZES) -> list[Image.Image]:
    random = np.random.default_rng(0)
    images = [
        Image.fromarray(random.integers(0, 256, (detail, detail, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
        for detail, size in zip((6, 24, 96, 12), sizes, strict=False)
    ]
    return images + list(islice(sample_images(samples), SAMPLES_AS_PROBES))


def as_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def babble(seconds: float, rate: int, seed: int) -> NDArray[np.float64]:
    """Synthetic sung vowels. Unlike noise, they make a speech model write something."""
    random = np.random.default_rng(seed)
    time = np.arange(rate // 4) / rate
    syllables = []
    for _ in range(int(seconds * 4) + 1):
        tones = random.uniform(100, 160) * np.arange(1, 25)[:, None]
        formants = np.array(_VOWELS[random.integers(len(_VOWELS))])
        loudness = (1 / (1 + ((tones - formants) / 80) ** 2)).sum(1, keepdims=True) * tones[0] / tones
        syllables.append((loudness * np.sin(2 * np.pi * tones * time)).sum(0) * np.hanning(len(time)))
    sound = np.concatenate(syllables)[: int(seconds * rate)]
    return np.asarray(sound / np.abs(sound).max() / 2 + random.normal(0, 0.003, len(sound)))


def sample_images(folder: Path | None) -> Iterator[Image.Image]:
    return (image for _, image in opened_samples(folder, open_upright_rgb, "images"))


def opened_samples(folder: Path | None, read: Callable[[bytes], Opened], kind: str) -> Iterator[tuple[Path, Opened]]:
    """Yields each distinct file and what `read` makes of it, in a repeatable random order.

    Files of other formats are skipped.
    """
    if folder is None:
        return
    seen: set[int] = set()
    for file in shuffled(sorted(folder.rglob("*"))):
        if len(seen) < _MOST_FILES and file.is_file() and hash(data := file.read_bytes()) not in seen:
            try:
                yield file, read(data)
                seen.add(hash(data))
            except RequestError as error:
                if not isinstance(error, UnknownFormatError):
                    raise SourceError(f"samples: {file}: {error}") from error
    if not seen:
        raise SourceError(f"samples: {folder} must be a folder with {kind} in it")
