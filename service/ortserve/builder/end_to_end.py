"""Sends raw inputs through a finished bundle, and compares its predictions with the reference library's.

The probes only show that the graph computes what the loaded module does. This shows that we loaded the right one,
and that encoding and decoding are right too.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ortserve.batching.engine import Engine
from ortserve.builder.graphs import original_outputs
from ortserve.builder.sources.original import Case, Reference, SourceGraph
from ortserve.bundle.folder import graph_file
from ortserve.bundle.manifest import Manifest
from ortserve.errors import ConversionError, InvalidInputError, OrtserveError, SourceError, first_line, quoted
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import CPU
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session, Tensors
from ortserve.tasks import load_task


def compare_with_reference(
    reference: Reference, manifest: Manifest, graphs: Mapping[str, SourceGraph], folder: Path, converted: bool
) -> str:
    """Returns what was compared, in words. Raises if a prediction differs."""
    task = load_task(manifest.model_copy(update={"hooks": False}), folder)
    predict = _reference_step(reference, "cannot load this model", reference.open)
    engines = {
        name: Engine(spec, Session(graph_file(folder, name), CPU, Resources(usable_cores())))
        for name, spec in manifest.graphs.items()
        if converted
    }
    longest = 0
    for case in reference.cases:
        expected = _reference_step(reference, f"fails on {quoted(case.value)}", predict, case.value, **case.parameters)
        parameters = task.parameters.model_validate(case.parameters)
        encoded = task.encode(case.value, parameters)
        graph, spec = graphs[encoded.graph], manifest.graphs[encoded.graph]
        longest = max(longest, *map(spec.length_of, encoded.rows))
        if converted:
            outputs = [_run(engines[encoded.graph], row) for row in encoded.rows]
            if not task.difference(task.decode(outputs, encoded, parameters), expected):
                continue
        # Rounding may have tipped a near tie. Then the original's outputs are close to ours, and decode as expected.
        exact = [original_outputs(graph, spec, row) for row in encoded.rows]
        if problem := task.difference(task.decode(exact, encoded, parameters), expected):
            raise SourceError(
                f"ortserve would not answer as {reference.name} does, so it is not served. For {_describe(case)}, "
                f"{problem}"
            )
        if converted:
            _require_close(outputs, exact, case)
    of_length = f" of up to {longest} tokens" if manifest.graph.sequences else ""
    return f"{reference.name}, on {len(reference.cases)} inputs{of_length}"


def _reference_step(reference: Reference, failure: str, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return step(*args, **kwargs)
    except OrtserveError:
        raise
    except Exception as error:
        raise SourceError(f"{reference.name} {failure}, so it cannot be checked: {first_line(error)}") from error


def _run(engine: Engine, row: Tensors) -> Tensors:
    try:
        return engine.run([row])[0]
    except InvalidInputError as error:
        length = engine.spec.length_of(row)
        raise ConversionError(f"the graph fails on {length} tokens ({error}); set a lower `max_length`") from error


def _require_close(outputs: list[Tensors], exact: list[Tensors], case: Case) -> None:
    error = max(
        relative_error(ours[name], theirs[name]) for ours, theirs in zip(outputs, exact, strict=True) for name in theirs
    )
    if error > TOLERANCE["fp32"]:
        raise ConversionError(f"the graph differs from the original for {_describe(case)}: relative error {error:.2g}")


def _describe(case: Case) -> str:
    prompt = case.parameters.get("prompt_name")
    return quoted(case.value) + (f" with the prompt {prompt!r}" if prompt else "")
