"""What the loaders of encoder-decoders share: the saved generation settings, and the tokenizer of the answers."""

from collections.abc import Collection
from typing import Any

import transformers

from ortserve.builder.originals.onnx_checkpoint import require_pytorch_weights
from ortserve.builder.originals.pretrained import location_of, read_config
from ortserve.bundle.decoder import Rules
from ortserve.config.source import Source
from ortserve.errors import SourceError, quoted
from ortserve.tasks.common.generated_text import MOST_BEAMS

DEFAULT_NEW_TOKENS = 20  # transformers'
# These change no token. Those for sampling only apply with `do_sample`, which is refused.
_WITHOUT_EFFECT = {
    *("transformers_version", "pad_token_id", "bos_token_id", "use_cache", "cache_implementation", "cache_config"),
    *("return_dict_in_generate", "compile_config", "disable_compile", "low_memory", "remove_invalid_values"),
    *("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
}
_WITHOUT_EFFECT_PREFIXES = ("_", "output_", "assistant_", "num_assistant_", "target_lookbehind")
_LENGTHS = {"max_length", "min_length"}
_OFF = {"num_return_sequences": 1, "num_beam_groups": 1, "encoder_repetition_penalty": 1, "guidance_scale": 1}


def generation_config(source: Source, task: str) -> Any:
    """The model's saved generation config, with the overrides from model.yaml. Needs no weights."""
    require_pytorch_weights(source, task)
    try:
        config = transformers.GenerationConfig.from_pretrained(location_of(source, "config.json"))
    except OSError:  # older models keep these in config.json, and reading that as a model's config drops them
        location = location_of(source, "config.json")
        config = transformers.GenerationConfig.from_pretrained(location, "config.json", _from_model_config=True)
    for name, value in source.generation.items():
        setattr(config, name, value)
    if config.decoder_start_token_id is None:
        config.decoder_start_token_id = getattr(read_config(source), "decoder_start_token_id", None)
    return config


def rules_of(config: Any) -> Rules:
    """Refuses a setting that would change the text, and that ortserve does not implement."""
    known = vars(transformers.GenerationConfig()).keys() - _WITHOUT_EFFECT
    saved = {
        name: value
        for name, value in vars(config).items()
        if name in known and value is not None and not name.startswith(_WITHOUT_EFFECT_PREFIXES)
    }
    for name in saved.keys() - Rules.model_fields.keys() - _LENGTHS:
        if saved[name] and saved[name] != _OFF.get(name):
            fix = "set `generation: {do_sample: false}` in model.yaml" if name == "do_sample" else "remove it"
            raise SourceError(
                f"its generation settings have {name}={quoted(saved[name])}, which ortserve does not implement; to "
                f"serve the model without that, {fix}"
            )
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if not isinstance(start, int) or saved.get("num_beams", 1) > MOST_BEAMS:
        raise SourceError(
            f"its generation settings need one decoder_start_token_id, and num_beams of {MOST_BEAMS} at most"
        )
    ends = _as_tuple(config.eos_token_id)
    derived = {
        "decoder_start_token_id": start,
        "eos_token_id": ends,
        "forced_eos_token_id": _as_tuple(config.forced_eos_token_id),
        # The two lengths count the start token.
        "max_new_tokens": config.max_new_tokens or (config.max_length or DEFAULT_NEW_TOKENS + 1) - 1,
        "min_new_tokens": saved.get("min_new_tokens", (config.min_length or 1) - 1),
        "bad_words_ids": [word for word in config.bad_words_ids or () if not (len(word) == 1 and word[0] in ends)],
    }
    return Rules.model_validate(saved | derived)


def length_notes(config: Any) -> tuple[str, ...]:
    if config.max_new_tokens or config.max_length:
        return ()
    return (
        f"it was saved without a length, so its answers are cut after {DEFAULT_NEW_TOKENS} tokens, as in transformers; "
        "send `max_new_tokens`, or set it under `generation` in model.yaml",
    )


def generated(model: Any, config: Any, inputs: Any, **parameters: Any) -> Any:
    """The reference's tokens for one input."""
    model.generation_config = config
    return model.generate(**inputs, **parameters, use_cache=True, return_dict_in_generate=False)[0]


def _as_tuple(ids: int | Collection[int] | None) -> tuple[int, ...]:
    return (ids,) if isinstance(ids, int) else tuple(ids or ())
