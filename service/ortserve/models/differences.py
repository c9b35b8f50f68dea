"""What can be told about two versions of a model without live traffic."""

import asyncio
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from ortserve.errors import ConfigError, message_of, quoted
from ortserve.loading.version import Version
from ortserve.pipeline.call import Call
from ortserve.pipeline.memory import unlimited
from ortserve.tasks import task_class
from ortserve.tasks.common.scoring import VECTOR

_TEXTS = (
    "How do I reset my password?",
    "The film was good, and the meal was not.",
    "Rain is expected in the north on Tuesday, with strong winds along the coast by evening.",
    "invoice 20417 overdue",
    "A cell makes a protein by reading a copy of one of its genes.",
)


class Difference(NamedTuple):
    reason: str  # for a metric's label
    message: str


def gives_vectors(version: Version) -> bool:
    return task_class(version.manifest.task).scoring(version.manifest) is VECTOR


def differences(old: Version, new: Version) -> Iterator[Difference]:
    """Those that a client would notice in every answer."""
    if (before := old.manifest.task) != (now := new.manifest.task):
        yield Difference("task_changed", f"the task changed from {before} to {now}")
    elif (labels_before := _labels(old)) != (labels := _labels(new)):
        yield Difference("labels_changed", f"the labels changed: {_label_changes(labels_before, labels)}")
    elif gives_vectors(new) and (size_before := _vector_size(old)) != (size := _vector_size(new)):
        yield Difference("vector_size_changed", f"the vector size changed from {size_before} to {size}")
    elif old.manifest.hooks != new.manifest.hooks:
        change = "added" if new.manifest.hooks else "removed"
        yield Difference("outputs_changed", f"hooks.py was {change}, so requests and responses have another format")
    elif (outputs_before := _outputs(old)) != (outputs := _outputs(new)):
        yield Difference("outputs_changed", f"the outputs changed from {outputs_before} to {outputs}")


async def require_same_vectors(sharing_traffic: Sequence[Version]) -> None:
    for first, second in combinations(sharing_traffic, 2):
        if (gives_vectors(first) or gives_vectors(second)) and (problem := await _vector_problem(first, second)):
            raise ConfigError(
                f"the versions {first.id.version} and {second.id.version} cannot share traffic, because an index "
                f"built from both would be corrupt: {problem}. Give one of them all the traffic, or set "
                "`allow_mixed_vectors: true` if you mean it"
            )


async def _vector_problem(first: Version, second: Version) -> str | None:
    if difference := next(differences(first, second), None):
        return difference.message
    task = first.task
    example = task.example()
    inputs = [*([] if example is None else task.split(example)), *(_TEXTS if "text" in task.view.form else ())]
    if not inputs:
        return "their vectors cannot be compared, since hooks.py has no EXAMPLE"
    needed = second.entry.config.accuracy.cosine
    prompts = sorted({name for each in (first, second) for name in each.manifest.settings.get("prompts", ())})
    sides = sorted({name for each in (first, second) for name in each.manifest.settings.get("sides", ())})
    ways: dict[str, dict[str, str]] = {"": {}}
    ways |= {f" with the prompt {quoted(name)}": {"prompt_name": name} for name in prompts}
    ways |= {f" for a {name}": {"input_type": name} for name in sides}
    for way, parameters in ways.items():
        try:
            vectors = [[await _vector(version, value, parameters) for value in inputs] for version in (first, second)]
            mean = fmean(map(task.similarity, *vectors))
        except Exception as error:
            return f"their vectors cannot be compared{way}: {message_of(error)}"
        if mean < needed - 1e-6:
            return f"their vectors have a mean cosine of {mean:.3f}{way}, and accuracy.cosine is {needed:g}"
    return None


async def _vector(version: Version, value: Any, parameters: dict[str, str]) -> Any:
    """A full queue does not refuse it, or a rollback could fail under load."""
    call = Call([deepcopy(value)], parameters=parameters, give_way=partial(asyncio.sleep, 0))
    return (await version.pipeline.predict(call, unlimited())).predictions[0]


def _labels(version: Version) -> list[Any]:
    settings = version.manifest.settings
    return [*settings.get("labels", ()), *(name for names in settings.get("classes", {}).values() for name in names)]


def _label_changes(before: list[Any], now: list[Any]) -> str:
    changes = {"added": sorted({*now} - {*before}), "removed": sorted({*before} - {*now})}
    listed = [f"{quoted(labels, 200)} {verb}" for verb, labels in changes.items() if labels]
    return ", ".join(listed) or "they are the same names in another order"


def _vector_size(version: Version) -> int:
    return version.manifest.graph.outputs[0].shape[-1]


def _outputs(version: Version) -> str:
    return ", ".join(f"{quoted(spec.name)} {list(spec.shape)}" for spec in version.task.signature.outputs)
