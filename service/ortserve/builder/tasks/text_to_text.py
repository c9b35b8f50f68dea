"""Encoder-decoders of text, such as T5, BART and Marian."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from ortserve.builder.originals.base import Case, LoadedModel, Reference
from ortserve.builder.originals.generating import GeneratingOriginal
from ortserve.builder.originals.pretrained import Checkpoint, load_pretrained
from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.tasks._generation import generated, generation_config, length_notes, rules_of
from ortserve.builder.tasks._marian_tokenizer import adapt_marian
from ortserve.builder.tasks._text import TextModel, check_limit_without_weights, joined_punctuation, open_tokenizer
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.tasks.common.text import TOKENIZER_FILE

OWN_KEYS = ("generation",)
_FEW_TOKENS = 8


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.generates and checkpoint.reads == "text"


def load(source: Source, folder: Path) -> LoadedModel:
    config = generation_config(source, "text-to-text")
    rules = rules_of(config)
    tokenizer = open_tokenizer(source)
    settings = {"answer_tokenizer_file": TOKENIZER_FILE, "joins": joined_punctuation(tokenizer)}
    if type(tokenizer).__name__ == "MarianTokenizer":
        settings |= adapt_marian(tokenizer, folder)
    check_limit_without_weights(source, tokenizer.model_max_length)
    text = TextModel(load_pretrained(transformers.AutoModelForSeq2SeqLM, source), tokenizer, source, folder)
    text.prompts, text.default_prompt = text.configured_prompts({}, None)
    original = GeneratingOriginal(text.model, rules)
    text.decoder = original.decoder
    probes = [*probe_texts(source.samples), text.longest_text()]
    few = {"max_new_tokens": min(_FEW_TOKENS, original.decoder.rules.max_new_tokens)}
    # Full-length generation is slow, so only two texts get it: the first built-in one, and the last or a sample.
    cases = [
        Case(probes[0], {}),
        Case(probes[-2], {}),
        Case(probes[1], few | {"num_beams": 3}),
        *text.cases(probes[4:], **few),
    ]
    reference = Reference("transformers' generate", partial(_open_reference, source, config, text), cases)
    loaded = text.loaded("text-to-text", original, settings, probes, evaluation_texts(source.samples), reference)
    return replace(
        loaded, graphs={MAIN_GRAPH: original.graph_like(loaded.graphs[MAIN_GRAPH])}, notes=length_notes(config)
    )


def _open_reference(source: Source, config: Any, text: TextModel) -> Callable[..., Any]:
    model = load_pretrained(transformers.AutoModelForSeq2SeqLM, source)
    tokenizer = open_tokenizer(source)

    def predict(value: str, prompt_name: str | None = None, **parameters: Any) -> Any:
        inputs = tokenizer(
            text.prompt_text(prompt_name) + value, truncation=True, max_length=text.limit, return_tensors="pt"
        )
        return {"text": tokenizer.decode(generated(model, config, inputs, **parameters), skip_special_tokens=True)}

    return predict
