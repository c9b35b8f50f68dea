"""Encoder-decoders that write a text for an image, such as TrOCR."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from ortserve.builder.originals.base import Case, LoadedModel, Reference
from ortserve.builder.originals.generating import GeneratingOriginal
from ortserve.builder.originals.pretrained import Checkpoint, load_pretrained, read_config
from ortserve.builder.tasks._generation import generated, generation_config, length_notes, rules_of
from ortserve.builder.tasks._images import Preprocessing, opened
from ortserve.builder.tasks._text import joined_punctuation, open_tokenizer, require_usable
from ortserve.bundle.decoder import Options
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks.common.generated_text import AnswerSettings
from ortserve.tasks.common.text import TOKENIZER_FILE

OWN_KEYS = ("generation",)


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.generates and checkpoint.reads == "image"


def load(source: Source, folder: Path) -> LoadedModel:
    if (kind := read_config(source).model_type) != "vision-encoder-decoder":
        raise SourceError(f"image-to-text serves a VisionEncoderDecoderModel, such as TrOCR, and not {kind}")
    config = generation_config(source, "image-to-text")
    rules = rules_of(config)
    images = Preprocessing(source)
    require_usable(tokenizer := open_tokenizer(source))
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    original = GeneratingOriginal(_load_model(source), rules)
    rules = original.decoder.rules
    asking = Options(rules.max_new_tokens, rules.num_beams).with_start([rules.decoder_start_token_id])
    graph = original.graph_like(images.graph(original))
    cases = images.cases()
    cases[0] = Case(cases[0].value, {"num_beams": 2, "max_new_tokens": min(4, rules.max_new_tokens)})
    answers = AnswerSettings(answer_tokenizer_file=TOKENIZER_FILE, joins=joined_punctuation(tokenizer))
    return LoadedModel(
        "image-to-text",
        {MAIN_GRAPH: replace(graph, evaluation=(row | asking for row in graph.evaluation))},
        images.recipe.model_dump() | answers.model_dump(),
        notes=length_notes(config),
        reference=Reference(
            "transformers' generate", partial(_open_reference, source, config, images.processor), cases
        ),
    )


def _load_model(source: Source) -> Any:
    return load_pretrained(transformers.VisionEncoderDecoderModel, source, unused=("encoder.pooler.",))


def _open_reference(source: Source, config: Any, processor: Any) -> Callable[..., Any]:
    model = _load_model(source)
    tokenizer = open_tokenizer(source)

    def predict(file: bytes, **parameters: Any) -> Any:
        tokens = generated(model, config, processor(opened(file), return_tensors="pt"), **parameters)
        return {"text": tokenizer.decode(tokens, skip_special_tokens=True)}

    return predict
