"""Loads an embedding model of sentence-transformers, with each way in which it reads queries and documents."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ortserve.builder.originals.base import Case, LoadedModel, Reference, SourceGraph
from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.tasks._saved_model import SavedModel, is_table
from ortserve.builder.tasks._sentence_transformers import SentenceModel
from ortserve.builder.tasks._static import StaticModel
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.tasks.common.sides import INPUT_TYPES, InputType

_OTHER_DOCUMENT_PROMPTS = ("passage", "corpus")


@dataclass(frozen=True)
class EmbeddingKind:
    task: str
    output: Callable[[dict[str, Any]], torch.Tensor]  # of the graph, from the features that the last module returns
    settings: Callable[[SentenceModel], dict[str, Any]]  # the task's own, for one side
    prediction: Callable[[Any], Any]  # in the task's format, from what the library's `encode` returns
    default_side: InputType | None = None  # of a text without `input_type`


def load_sides(saved: SavedModel, kind: EmbeddingKind, folder: Path) -> LoadedModel:
    samples = saved.source.samples

    def open_reference() -> Callable[..., Any]:
        model = saved.open_reference()
        methods = {None: model.encode, "query": model.encode_query, "document": model.encode_document}

        def predict(text: str, input_type: InputType | None = None, prompt_name: str | None = None) -> Any:
            return kind.prediction(methods[input_type or kind.default_side](text, prompt_name=prompt_name))

        return predict

    def load(text: SentenceModel, probes: list[str]) -> LoadedModel:
        original = text.original("embedding", kind.output)
        return text.loaded(kind.task, original, kind.settings(text), probes, evaluation_texts(samples), reference)

    cases: list[Case] = []
    reference = Reference(f"{saved.class_name}.encode", open_reference, cases)
    plain = _model_of_side(saved, folder, kind.default_side)
    probes = [*probe_texts(samples), plain.longest_text()]
    loaded = load(plain, probes)
    cases += plain.cases(probes)
    graph_names = {plain.modules: MAIN_GRAPH}
    for side in INPUT_TYPES:
        text = _model_of_side(saved, folder, side)
        probes = [*probe_texts(samples), text.longest_text()]
        if text.reads_like(plain) and kind.settings(text) == kind.settings(plain):
            probes = probes[:1]
        else:
            loaded = _with_side(loaded, side, graph_names.setdefault(text.modules, side), load(text, probes))
        cases += [Case(each, {"input_type": side}) for each in probes]
    return loaded.with_warnings(*unused_prompt_warnings(plain.prompts))


def unused_prompt_warnings(prompts: dict[str, str]) -> list[str]:
    return [
        f"`input_type: document` does not use its prompt {name!r}, just as `encode_document` does not; to use it, add "
        f"`prompts: {{document: {prompts[name]!r}}}` to model.yaml"
        for name in _OTHER_DOCUMENT_PROMPTS
        if prompts.get(name) and not prompts["document"]
    ]


def _model_of_side(saved: SavedModel, folder: Path, side: InputType | None) -> SentenceModel:
    return (StaticModel if is_table(saved.modules_for(side)[0]) else SentenceModel)(saved, folder, side)


def _with_side(loaded: LoadedModel, side: InputType, graph_name: str, own: LoadedModel) -> LoadedModel:
    """Adds a side to `loaded`. `own` is that side, loaded as a model by itself."""
    changes = {key: value for key, value in own.settings.items() if value != loaded.settings.get(key)}
    changes["graph"] = graph_name
    graph = own.graphs[MAIN_GRAPH]
    if graph_name in loaded.graphs:
        graph = _shared(loaded.graphs[graph_name], graph)
    return replace(
        loaded,
        graphs=loaded.graphs | {graph_name: graph},
        settings=loaded.settings | {"sides": loaded.settings.get("sides", {}) | {side: changes}},
        warnings=tuple(dict.fromkeys((*loaded.warnings, *own.warnings))),
    )


def _shared(first: SourceGraph, second: SourceGraph) -> SourceGraph:
    """One graph for two sides, which is checked on the rows of both."""
    for_both = {
        "max_length": max(first.spec.max_length or 0, second.spec.max_length or 0),
        "mask": first.spec.mask and second.spec.mask,
    }
    return replace(
        first,
        spec=first.spec.model_copy(update=for_both),
        rows=[*first.rows, *second.rows],
        evaluation=chain(first.evaluation, second.evaluation),
    )
