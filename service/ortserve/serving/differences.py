"""What can be told about two versions of a model without live traffic."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from ortserve.errors import ConfigError, message_of, quoted
from ortserve.serving.deployment import Deployment
from ortserve.serving.side_run import SideRun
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


def gives_vectors(deployment: Deployment) -> bool:
    return task_class(deployment.manifest.task).scoring(deployment.manifest) is VECTOR


def differences(old: Deployment, new: Deployment) -> Iterator[Difference]:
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


def require_same_vectors(sharing_traffic: Sequence[Deployment]) -> None:
    for first, second in combinations(sharing_traffic, 2):
        if (gives_vectors(first) or gives_vectors(second)) and (problem := _vector_problem(first, second)):
            raise ConfigError(
                f"the versions {first.id.version} and {second.id.version} cannot share traffic, because an index "
                f"built from both would be corrupt: {problem}. Give one of them all the traffic, or set "
                "`allow_mixed_vectors: true` if you mean it"
            )


def _vector_problem(first: Deployment, second: Deployment) -> str | None:
    if difference := next(differences(first, second), None):
        return difference.message
    task, example = first.task, first.task.example()
    inputs = [*([] if example is None else task.split(example)), *(_TEXTS if "text" in task.view.form else ())]
    if not inputs:
        return "their vectors cannot be compared, since hooks.py has no EXAMPLE"
    runs, needed = (SideRun(first), SideRun(second)), second.entry.config.accuracy.cosine
    prompts = sorted({name for each in (first, second) for name in each.manifest.settings.get("prompts", ())})
    for prompt in (None, *prompts):
        parameters = task.parameters.model_validate({"prompt_name": prompt} if prompt else {})
        with_prompt = f" with the prompt {quoted(prompt)}" if prompt else ""
        try:
            mean = fmean(task.similarity(*(run.predict(value, parameters) for run in runs)) for value in inputs)
        except Exception as error:
            return f"their vectors cannot be compared{with_prompt}: {message_of(error)}"
        if mean < needed - 1e-6:
            return f"their vectors have a mean cosine of {mean:.3f}{with_prompt}, and accuracy.cosine is {needed:g}"
    return None


def _labels(deployment: Deployment) -> list[Any]:
    settings = deployment.manifest.settings
    return [*settings.get("labels", ()), *(name for names in settings.get("classes", {}).values() for name in names)]


def _label_changes(before: list[Any], now: list[Any]) -> str:
    changes = {"added": sorted({*now} - {*before}), "removed": sorted({*before} - {*now})}
    listed = [f"{quoted(labels, 200)} {verb}" for verb, labels in changes.items() if labels]
    return ", ".join(listed) or "they are the same names in another order"


def _vector_size(deployment: Deployment) -> int:
    return deployment.manifest.graph.outputs[0].shape[-1]


def _outputs(deployment: Deployment) -> str:
    return ", ".join(f"{quoted(spec.name)} {list(spec.shape)}" for spec in deployment.task.signature.outputs)
