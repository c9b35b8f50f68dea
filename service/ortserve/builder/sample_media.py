"""Images and sounds to check a model on: generated ones, and those in the user's `samples` folder."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ortserve.builder.sample_files import shuffled
from ortserve.builder.samples import SAMPLES_AS_PROBES
from ortserve.builder.sources.original import Finding
from ortserve.bundle.folder import Probe
from ortserve.errors import RequestError, SourceError, UnknownFormatError
from ortserve.tasks.common.image import open_upright_rgb

Opened = TypeVar("Opened")

_MOST_FILES = 400
_IMAGE_SIZES = ((320, 240), (201, 333), (97, 96))
_NEAR_CHANCE = 0.2  # of the way from guessing to being always right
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
    """Sung vowels. Unlike noise, they make a speech model write something."""
    random, time, syllables = np.random.default_rng(seed), np.arange(rate // 4) / rate, []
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
    """Different ones, in a random order that is the same each time. Files of other formats are passed over."""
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


def class_folder_judge(
    folder: Path | None, labels: Sequence[str]
) -> Callable[[Sequence[Probe]], Finding | None] | None:
    """Judges the model's answers for `sample_images(folder)`. None unless its subfolders are named after labels."""
    numbers = {_plain(name): number for number, label in enumerate(labels) for name in (label.split(",")[0], label)}
    if folder and any(_plain(each.name) in numbers for each in folder.rglob("*") if each.is_dir()):
        return partial(_accuracy_on_class_folders, folder, numbers)
    return None


def _accuracy_on_class_folders(folder: Path, numbers: dict[str, int], answers: Sequence[Probe]) -> Finding | None:
    right: defaultdict[int, list[bool]] = defaultdict(list)
    for (file, _), answer in zip(opened_samples(folder, open_upright_rgb, "images"), answers, strict=False):
        if (number := numbers.get(_plain(file.parent.name))) is not None:
            (scores,) = answer.outputs.values()
            right[number].append(scores.argmax() == number)
    if len(right) < 2:
        return None
    results: list[Any] = [each for of_class in right.values() for each in of_class]
    figure = f"it labels {fmean(results):.1%} of {len(results)} samples as their folders do"
    chance = 1 / len(right)
    if fmean(map(fmean, right.values())) > chance + _NEAR_CHANCE * (1 - chance):  # by class, in case one is common
        return Finding(figure, is_warning=False)
    return Finding(
        f"{figure}, which is no better than guessing. Check that `image` prepares pictures as your training did, that "
        "`labels` are in its order (torchvision's ImageFolder sorts them), and that these are the trained weights",
        is_warning=True,
    )


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())
