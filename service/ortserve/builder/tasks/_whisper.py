"""Loads Whisper."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ortserve.builder.originals.base import Case, LoadedModel, Reference, SourceGraph
from ortserve.builder.originals.generating import GeneratingOriginal
from ortserve.builder.originals.pretrained import load_pretrained, read_config
from ortserve.builder.sample_media import opened_samples
from ortserve.builder.tasks._audio import (
    babble_file,
    mel_filters,
    open_extractor,
    require_same_features,
    samples_of,
    start_as_wav,
    starts_of_samples,
)
from ortserve.builder.tasks._generation import generated, generation_config, rules_of
from ortserve.builder.tasks._text import open_tokenizer, require_usable
from ortserve.bundle.decoder import WhisperRules
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec, Interface
from ortserve.config.server import InputLimits
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.runtime.session import Tensors
from ortserve.tasks import load_task
from ortserve.tasks.common.spectrogram import FEATURES
from ortserve.tasks.common.text import TOKENIZER_FILE
from ortserve.tasks.speech.whisper import Language, WhisperSettings
from ortserve.tasks.speech.whisper_sound import HeardSound, WhisperSound

_CHECKED_TOKENS = 24  # of a window. On the invented sounds of the check, Whisper may go on for hundreds
_THRESHOLDS = ("no_speech_threshold", "logprob_threshold")


def load_whisper(source: Source, folder: Path, task_name: str) -> LoadedModel:
    config = generation_config(source, task_name)
    rules = rules_of(config)
    _require_supported(config, rules.num_beams)
    extractor = open_extractor(source)
    require_usable(tokenizer := open_tokenizer(source))
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    settings = _settings(config, read_config(source), _sound_like(extractor), tokenizer)
    sound = settings.sound
    rows = [_first_window(sound, babble_file(seconds, sound.rate, seed)) for seed, seconds in enumerate((9, 2))]
    require_same_features(rows[1], extractor, babble_file(2, sound.rate, 1))

    model = load_pretrained(transformers.AutoModelForSpeechSeq2Seq, source)
    whisper = WhisperRules(
        no_timestamps_token_id=config.no_timestamps_token_id,
        max_initial_timestamp_index=getattr(config, "max_initial_timestamp_index", None),
        language_ids=tuple(each.token for each in settings.languages),
        median_filter_width=model.config.median_filter_width,
        alignment_heads=_alignment_heads(config, model.config),
    )
    # For Whisper, transformers does not count the start tokens in max_length.
    new_tokens = config.max_new_tokens or config.max_length or model.config.max_target_positions
    original = GeneratingOriginal(model, rules.model_copy(update={"max_new_tokens": new_tokens}), whisper)
    spec = GraphSpec(inputs=(InputSpec(name=FEATURES, dtype="float32", shape=rows[0][FEATURES].shape),))
    graph = original.graph_like(SourceGraph(original, spec, rows))

    task = load_task(Interface(task=task_name, graphs={MAIN_GRAPH: graph.spec}, settings=settings.model_dump()), folder)
    size = sound.window_frames * sound.filters.hop
    starts = (
        file for _, file in opened_samples(source.samples, partial(start_as_wav, sound.rate, size), "sound files")
    )
    evaluation = (task.encode(file, task.parameters()).rows[0] for file in starts)
    checked = {"skips_silence": False, "most_new_tokens": min(_CHECKED_TOKENS, original.decoder.positions // 4)}
    open_reference = partial(_open_reference, source, config, settings, checked["most_new_tokens"])
    reference = Reference("transformers' generate", open_reference, _cases(settings, source.samples), checked)
    return LoadedModel(
        task_name, {MAIN_GRAPH: replace(graph, evaluation=evaluation)}, settings.model_dump(), reference=reference
    )


def _require_supported(config: Any, beams: int) -> None:
    if beams > 1:
        raise SourceError(
            f"its generation settings have num_beams={beams}, and ortserve decodes Whisper greedily; to accept that, "
            "set `generation: {num_beams: 1}` in model.yaml"
        )
    if getattr(config, "condition_on_prev_tokens", False):
        raise SourceError(
            "its generation settings have condition_on_prev_tokens, which ortserve does not implement; remove it"
        )
    if not hasattr(config, "no_timestamps_token_id"):
        raise SourceError(
            "its generation_config.json has no no_timestamps_token_id; copy that file from the Whisper model that it "
            "was trained from"
        )


def _alignment_heads(config: Any, sizes: Any) -> tuple[tuple[int, int], ...]:
    """The listed heads, or none if one does not exist: a distilled model may still list its teacher's."""
    heads = tuple(map(tuple, getattr(config, "alignment_heads", None) or ()))
    exist = all(layer < sizes.decoder_layers and head < sizes.decoder_attention_heads for layer, head in heads)
    return heads if exist else ()


def _sound_like(extractor: Any) -> WhisperSound:
    window = np.hanning(extractor.n_fft + 1)[:-1]
    filters = mel_filters(extractor.mel_filters.T, window, extractor.n_fft, extractor.hop_length)
    return WhisperSound(rate=extractor.sampling_rate, window_frames=extractor.nb_max_frames, filters=filters)


def _first_window(sound: WhisperSound, file: bytes) -> Tensors:
    heard = HeardSound(sound, file, InputLimits().max_audio_seconds)
    while not heard.is_scanned:
        heard.scan_further()
    return {FEATURES: heard.window(0)}


def _settings(config: Any, model_config: Any, sound: WhisperSound, tokenizer: Any) -> WhisperSettings:
    saved = {name: value for name, value in vars(config).items() if value is not None}
    is_multilingual = saved.get("is_multilingual", "lang_to_id" in saved)
    languages = []
    for token, number in saved["lang_to_id"].items() if is_multilingual else ():
        code = token.strip("<|>")
        others = [name for name, its_code in TO_LANGUAGE_CODE.items() if its_code == code]
        languages.append(Language(number, (LANGUAGES.get(code, code), code, token, *others)))
    tasks = saved["task_to_id"] if is_multilingual else {}
    # Older models state their language and task only as tokens.
    as_tokens = saved.get("forced_decoder_ids") or getattr(model_config, "forced_decoder_ids", None) or ()
    forced = set() if saved.keys() & {"language", "task"} else {token for _, token in as_tokens if token}
    named = str(saved.get("language")).lower()
    return WhisperSettings(
        sound=sound,
        languages=languages,
        language_token=next((each.token for each in languages if named in each.names or each.token in forced), None),
        translates=saved.get("task") == "translate" or tasks.get("translate") in forced,
        writes_timestamps=bool(saved.get("return_timestamps")),
        transcribe_token=tasks.get("transcribe"),
        translate_token=tasks.get("translate"),
        prompt_token=tokenizer.convert_tokens_to_ids("<|startofprev|>"),
        **{name: saved[name] for name in _THRESHOLDS if name in saved},
    )


def _cases(settings: WhisperSettings, samples: Path | None) -> list[Case]:
    sound = settings.sound
    size = sound.window_frames * sound.filters.hop
    short, long = (babble_file(share * size / sound.rate, sound.rate, 9) for share in (0.13, 1.1))
    asked: dict[str, Any] = {"prompt": "Zoë, ortserve."}
    if settings.languages:
        asked |= {"language": settings.languages[0].names[1], "translate": True}
    return [
        Case(short, asked),
        *(Case(file, {}) for file in (short, long, *starts_of_samples(samples, sound.rate, size))),
    ]


def _open_reference(source: Source, config: Any, settings: WhisperSettings, new_tokens: int) -> Callable[..., Any]:
    model = load_pretrained(transformers.AutoModelForSpeechSeq2Seq, source)
    extractor = open_extractor(source)
    tokenizer = open_tokenizer(source)
    saved_language = next((each.names[1] for each in settings.languages if each.token == settings.language_token), None)
    for name in (*_THRESHOLDS, "compression_ratio_threshold"):
        setattr(config, name, None)

    def predict(file: bytes, language: str | None = None, translate: bool = False, prompt: str | None = None) -> Any:
        samples = samples_of(file)
        padding = "longest" if len(samples) > extractor.n_samples else "max_length"
        inputs = extractor(
            samples, truncation=False, padding=padding, sampling_rate=extractor.sampling_rate, return_tensors="pt"
        )
        options: dict[str, Any] = {"return_timestamps": padding == "longest" or settings.writes_timestamps}
        if settings.languages:
            task = "translate" if translate or settings.translates else "transcribe"
            options |= {"language": language or saved_language, "task": task}
        if prompt:
            options["prompt_ids"] = tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        tokens = generated(model, config, inputs, max_new_tokens=new_tokens, **options)
        return {"text": tokenizer.decode(tokens, skip_special_tokens=True).strip()}

    return predict
