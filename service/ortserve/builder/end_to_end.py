"""Sends raw inputs through a finished bundle, and compares its predictions with the reference library's.

The probes only show that the graph computes what the loaded module does. This shows that we loaded the right one,
and that encoding and decoding are right too.
"""

import tempfile
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ortserve.batching.engine import Engine
from ortserve.builder.graphs import original_outputs
from ortserve.builder.originals.base import Case, Reference, SourceGraph
from ortserve.builder.samples import LONGEST_PROBE
from ortserve.bundle.decoder import TOKENS, Options
from ortserve.bundle.folder import decoder_file, graph_file
from ortserve.bundle.manifest import GraphSpec, Manifest
from ortserve.errors import ConversionError, InvalidInputError, OrtserveError, SourceError, first_line, quoted
from ortserve.generation.generator import encoder_spec, engine_of
from ortserve.graph.files import save_graph
from ortserve.graph.streamlining import streamline
from ortserve.runtime.agreement import TOLERANCE, in_order_of, relative_error
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import CPU, provider_of
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session, Tensors
from ortserve.tasks import load_task
from ortserve.tasks.common.base import Encoded, Task
from ortserve.tasks.common.values import CutShort


def compare_with_reference(
    reference: Reference, manifest: Manifest, graphs: Mapping[str, SourceGraph], folder: Path, converted: bool
) -> str:
    """Returns what was compared, in words. Raises if a prediction differs."""
    task = load_task(
        manifest.model_copy(update={"hooks": False, "settings": manifest.settings | reference.settings}), folder
    )
    predict = _reference_step(reference, "cannot load this model", reference.open)
    open_engine = cache(partial(open_on_cpu, folder, manifest))

    def run_graph(graph: str, row: Tensors) -> Tensors:
        spec = manifest.graphs[graph]
        lengths.append(length := spec.length_of(row))
        return _run(open_engine(graph, bool(spec.max_length) and length > LONGEST_PROBE), row)

    def run_original(graph: str, row: Tensors) -> Tensors:
        lengths.append(manifest.graphs[graph].length_of(row))
        exact = original_outputs(graphs[graph], manifest.graphs[graph], row)
        if converted:
            errors.append(error_of(graph, row, exact))
        return exact

    def error_of(graph: str, row: Tensors, exact: Tensors) -> float:
        spec = manifest.graphs[graph]
        ours = run_graph(graph, row)
        if spec.decoder:  # compare the logits of the first token at which the two generated texts differ
            pairs = zip(ours[TOKENS].tolist(), exact[TOKENS].tolist(), strict=False)
            shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            row = row | Options(0).with_start(shared[: spec.decoder.positions] or [0])
            return _error(spec, run_graph(graph, row), original_outputs(graphs[graph], spec, row))
        return _error(spec, ours, exact)

    lengths: list[int] = []
    for case in reference.cases:
        expected = _reference_step(reference, f"fails on {_describe(case)}", predict, case.value, **case.parameters)
        if converted and not task.difference(prediction_for(task, case, run_graph), expected):
            continue
        # Rounding may have tipped a near tie. Then the original's outputs are close to ours, and decode as expected.
        errors = [0.0]
        if problem := task.difference(prediction_for(task, case, run_original), expected):
            raise SourceError(
                f"ortserve would not answer as {reference.name} does, so it is not served. For {_describe(case)}, "
                f"{problem}"
            )
        if max(errors) > TOLERANCE["fp32"]:
            raise ConversionError(
                f"the graph differs from the original for {_describe(case)}: relative error {max(errors):.2g}"
            )
    reads_text = any(spec.max_length for spec in manifest.graphs.values())
    of_length = f" of up to {max(lengths)} tokens" if reads_text else ""
    return f"{reference.name}, on {len(reference.cases)} inputs{of_length}"


def prediction_for(task: Task[Any], case: Case, run: Callable[[str, Tensors], Tensors]) -> Any:
    """The pipeline's steps, without its queue. `run` gives a graph's outputs for a row."""
    parameters = task.parameters.model_validate(case.parameters)
    answer = task.encode(case.value, parameters)
    while isinstance(step := answer, Encoded):
        answer = task.decode([run(step.graph, row) for row in step.rows], step, parameters)
    return answer.prediction if isinstance(answer, CutShort) else answer


def _reference_step(reference: Reference, failure: str, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return step(*args, **kwargs)
    except OrtserveError:
        raise
    except Exception as error:
        raise SourceError(f"{reference.name} {failure}, so it cannot be checked: {first_line(error)}") from error


def open_on_cpu(folder: Path, manifest: Manifest, graph: str, for_long_texts: bool = False) -> Engine:
    """Long texts run with fused attention, as they will be served, because the plain graph would need gigabytes."""
    spec = manifest.graphs[graph]
    file = graph_file(folder, graph)
    if for_long_texts:
        streamline(model := ir.load(file), provider_of(CPU).attention_kernels(CPU), spec.can_be_padded)
        save_graph(model, file := Path(tempfile.mkdtemp(), file.name))  # the build's own temporary folder holds it
    resources = Resources(usable_cores(), keeps_memory=not for_long_texts)
    decoders = [Session(decoder_file(graph_file(folder, graph)), CPU, resources)] if spec.decoder else []
    return engine_of(spec, Engine(encoder_spec(spec), Session(file, CPU, resources)), *decoders)


def _run(engine: Engine, row: Tensors) -> Tensors:
    try:
        return engine.run([row])[0]
    except InvalidInputError as error:
        if not engine.spec.max_length:
            raise ConversionError(f"the graph fails where the original does not: {error}") from error
        length = engine.spec.length_of(row)
        raise ConversionError(f"the graph fails on {length} tokens ({error}); set a lower `max_length`") from error


def _error(spec: GraphSpec, outputs: Tensors, exact: Tensors) -> float:
    pairs = [(outputs[each.name], exact[each.name], each.unordered) for each in spec.outputs]
    return max(relative_error(in_order_of(theirs, ours) if is_set else ours, theirs) for ours, theirs, is_set in pairs)


def _describe(case: Case) -> str:
    prompt = case.parameters.get("prompt_name")
    value = f"a file of {len(case.value)} bytes" if isinstance(case.value, bytes) else quoted(case.value)
    return value + (f" with the prompt {prompt!r}" if prompt else "")
