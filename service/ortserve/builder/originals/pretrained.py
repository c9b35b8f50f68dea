"""What the loaders of Hugging Face folders share."""

import json
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from ortserve.builder.originals.base import require_weights
from ortserve.builder.originals.onnx_checkpoint import OnnxModule, onnx_file_of
from ortserve.builder.samples import LONGEST_PROBE
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks.common.labels import Labels

# Naming the attention also stops a config.json from naming a kernel to fetch from the hub and run.
MODEL_OPTIONS = {"dtype": torch.float32, "attn_implementation": "eager"}

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_MAIN_INPUTS = {"pixel_values": "image", "input_values": "audio", "input_features": "audio"}
_TRAINING_ONLY = (".masked_spec_embed", ".num_batches_tracked")
# Left in a checkpoint by pre-training; no answer of a fine-tuned model uses them.
_PRETRAINING_HEADS = {
    *("pooler", "cls", "lm_head", "predictions", "sop_classifier", "lm_predictions", "mask_predictions"),
    *("vocab_transform", "vocab_layer_norm", "vocab_projector", "discriminator_predictions"),
}


@dataclass(frozen=True)
class Checkpoint:
    """What a folder says about itself, from which its task is inferred."""

    architecture: str  # the class that transformers saved; empty if sentence-transformers' modules decide the output
    saved_as: str | None = None  # the class that sentence-transformers saved
    is_onnx: bool = False  # it has no PyTorch weights
    reads: str = "text"  # or "image" or "audio"
    generates: bool = False  # it is an encoder-decoder that writes its answer token by token


def describe_checkpoint(source: Source) -> Checkpoint:
    is_onnx = bool(onnx_file_of(source.path))
    if (source.path / "modules.json").exists():
        saved_as = read_json(source.path / "config_sentence_transformers.json").get("model_type")
        return Checkpoint("", saved_as or "SentenceTransformer", is_onnx)
    if is_timm(source):
        require_package("timm", "a timm model", "vision")
        has_head = read_config(source).num_labels
        return Checkpoint("TimmWrapperForImageClassification" if has_head else "TimmWrapperModel", reads="image")
    config = read_config(source)
    head = _ADAPTER_HEADS.get(_adapter(source.path).get("task_type", ""))
    saved = (config.architectures or [""])[0]
    saved_class = getattr(transformers, saved, None)
    reads = _MAIN_INPUTS.get(getattr(saved_class, "main_input_name", ""), "text")
    generates = not (head or is_onnx) and config.is_encoder_decoder and hasattr(saved_class, "generate")
    return Checkpoint(head or saved, is_onnx=is_onnx, reads=reads, generates=bool(generates))


def read_json(file: Path) -> Any:
    """Empty if there is no such file."""
    return json.loads(file.read_bytes()) if file.exists() else {}


def is_timm(source: Source) -> bool:
    return "pretrained_cfg" in read_json(source.path / "config.json")


def require_package(package: str, user: str, extra: str) -> None:
    if not find_spec(package):
        raise SourceError(f"{user} needs {package}, which is not installed; install ortserve with the [{extra}] extra")


def read_config(source: Source) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        location_of(source, "config.json"), trust_remote_code=source.trust_remote_code
    )
    if config.model_type == "timm_wrapper" and config.model_args:
        # timm 1.0.32 saves the class count here as well, and transformers would then pass it twice.
        config.model_args.pop("num_classes", None)
    return config


def location_of(source: Source, *files: str) -> str:
    """The model's folder, or its base model's location if the folder holds an adapter and none of `files`."""
    base = _adapter(source.path).get("base_model_name_or_path")
    return str(base) if base and not any((source.path / name).exists() for name in files) else source.location


def load_pretrained(model_class: Any, source: Source, subfolder: str = "", unused: tuple[str, ...] = ()) -> Any:
    """Refuses a checkpoint with missing or unused weights. Weights whose names start with `unused` may be missing."""
    folder = source.path / subfolder
    if has_adapter := bool(_adapter(folder)):
        require_package("peft", f"its adapter ({_ADAPTER_CONFIG})", "convert")
    require_weights(source)
    if file := onnx_file_of(folder):
        return OnnxModule(read_config(source), file, source)

    def load() -> Any:
        options = MODEL_OPTIONS | ({"config": read_config(source)} if is_timm(source) else {})
        trust = source.trust_remote_code
        return model_class.from_pretrained(folder, trust_remote_code=trust, output_loading_info=True, **options)

    model, report = load()
    missing = set(report["missing_keys"])  # transformers fills these with random numbers, and only logs it
    if has_adapter:  # the report covers only the adapter, so find missing (random) weights by loading twice
        again = load()[0].state_dict()
        missing |= {
            key
            for key, x in model.state_dict().items()
            if not torch.equal(x, again[key]) and "original_module" not in key
        }
    if missing := {key for key in missing if not (key.startswith(unused) or key.endswith(_TRAINING_ONLY))}:
        raise SourceError(
            f"the checkpoint has no weights for {', '.join(sorted(missing)[:4])}, so {type(model).__name__} would "
            "answer at random; it was probably not trained for this task"
        )
    if left_over := sorted(
        report["unexpected_keys"] if has_adapter else _left_over_heads(model, report["unexpected_keys"])
    ):
        raise SourceError(
            f"the checkpoint holds {', '.join(left_over[:4])}, which {type(model).__name__} would not use. Name the "
            "`task` that they are for; or, if they belong to your own class, serve that as a `model.py:build` source"
        )
    model.config.use_cache = False
    return merge_adapters(model).eval()


def merge_adapters(model: Any) -> Any:
    """Merges PEFT adapters into the weights where possible, so that they add no inference time."""
    for module in model.modules() if getattr(model, "peft_config", None) else ():
        if hasattr(type(module), "merge"):
            module.merge()
    return model


def open_pipeline(task: str, source: Source, **parts: Any) -> Any:
    """transformers' own way to load and run the folder."""
    if file := onnx_file_of(source.path):
        return transformers.pipeline(task, OnnxModule(read_config(source), file, source), device="cpu", **parts)
    parts.pop("tokenizer", None)  # the pipeline loads its own
    options = dict(MODEL_OPTIONS)
    pipeline = transformers.pipeline(
        task,
        source.location,
        device="cpu",
        dtype=options.pop("dtype"),
        model_kwargs=options,
        trust_remote_code=source.trust_remote_code,
        **parts,
    )
    spare_attention_memory(pipeline.model)
    return pipeline


def spare_attention_memory(model: Any) -> None:
    """Switches a reference that reads long texts to SDPA attention, which holds no full matrix of scores."""
    config = model.config
    reads_long_texts = (getattr(config, "max_position_embeddings", None) or 0) > LONGEST_PROBE
    caps_scores = getattr(config, "attn_logit_softcapping", None)  # SDPA would leave the capping out
    if reads_long_texts and not caps_scores:
        with suppress(ValueError):  # the architecture does not support SDPA
            model.set_attn_implementation("sdpa")


def labels_of(config: Any) -> dict[str, Any]:
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if config.problem_type == "regression":
        return Labels(labels=labels, activation="none").model_dump()
    independent = config.problem_type == "multi_label_classification" or len(labels) == 1
    return Labels(labels=labels, activation="sigmoid" if independent else "softmax").model_dump()


def base_model_files(source: Source) -> list[Path]:
    """The files of the local base model of the folder's adapter. A change to one must make a new bundle."""
    base = Path(location_of(source, "config.json")).absolute()
    return sorted(filter(Path.is_file, base.iterdir())) if base != source.path and base.is_dir() else []


def _adapter(folder: Path) -> dict[str, Any]:
    return dict(read_json(folder / _ADAPTER_CONFIG))


def _left_over_heads(model: Any, unexpected: list[str]) -> list[str]:
    saved_class = (model.config.architectures or [""])[0]
    if saved_class != type(model).__name__ and hasattr(transformers, saved_class):
        return []  # a stock model is used for another task, as the config or sentence-transformers' modules ask
    own = {model.base_model_prefix, *(key.partition(".")[0] for key in model.base_model.state_dict())}
    return [key for key in unexpected if key.partition(".")[0] not in own | _PRETRAINING_HEADS]
