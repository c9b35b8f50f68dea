"""Scores a classifier on the `samples` that carry a label, and refuses one that does no better than guessing."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean

from ortserve.builder.graphs import batch_of
from ortserve.builder.originals.base import LabelledRows, LoadedModel
from ortserve.builder.sample_media import opened_samples
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.runtime.session import Tensors

_NEAR_CHANCE = 0.2  # an accuracy within this share of the gap between guessing and 100% counts as guessing
_MOST_SCORED = 400


def label_numbers(labels: Sequence[str]) -> Callable[[object], int | None]:
    """Returns a lookup from a label's name, as a folder or table cell spells it, to the label's number.

    For a label with synonyms, such as ImageNet's "tabby, tabby cat", the first name is enough.
    """
    numbers = {_plain(name): number for number, label in enumerate(labels) for name in (label.split(",")[0], label)}
    exact = {label: number for number, label in enumerate(labels)}
    return lambda name: exact.get(str(name), numbers.get(_plain(str(name))))


def in_class_folders(folder: Path | None, labels: Sequence[str], row_of: Callable[[bytes], Tensors]) -> LabelledRows:
    """The files whose folder is named after a label."""
    number_of = label_numbers(labels)
    if folder and any(number_of(each.name) is not None for each in folder.rglob("*") if each.is_dir()):
        for file, row in opened_samples(folder, row_of, "files for this model"):
            if (number := number_of(file.parent.name)) is not None:
                yield row, number


def check_labelled_samples(loaded: LoadedModel, source: Source, progress: Progress) -> Iterator[str]:
    """Yields a note with the model's accuracy, if its samples have at least two classes."""
    graph = next(iter(loaded.graphs.values()))
    by_class: defaultdict[int, list[bool]] = defaultdict(list)
    for row, number in islice(loaded.labelled, _MOST_SCORED):
        if not by_class:
            progress("scoring the model on its labelled samples")
        (scores,) = graph.original.run(batch_of([row], graph)).values()
        by_class[number].append(scores[0].argmax() == number)
    if len(by_class) < 2:
        return
    results = [each for of_class in by_class.values() for each in of_class]
    figure = f"it gives {fmean(results):.1%} of {len(results)} labelled samples their label"
    chance = 1 / len(by_class)
    # Averaged over the classes, so that always guessing the most common class does not pass.
    is_at_chance = fmean(map(fmean, by_class.values())) <= chance + _NEAR_CHANCE * (1 - chance)
    if is_at_chance and not source.allow_chance:
        suspects = (
            "`image` prepares pictures as your training did, that `labels` are in its order (torchvision's ImageFolder "
            "sorts them)"
            if source.image
            else f"{'`labels` are' if source.labels else 'id2label in config.json is'} in the order of its training"
        )
        raise SourceError(
            f"{figure}, which is no better than guessing. Check that {suspects}, and that these are the trained "
            "weights. If this is meant, set `accuracy: {allow_chance: true}`"
        )
    yield figure


def _plain(name: str) -> str:
    """A hyphen between words is a space. Any other counts, as in `-1` and `A-`."""
    return " ".join(re.sub(r"_|(?<=\w)-(?=\w)", " ", name.casefold()).split())
