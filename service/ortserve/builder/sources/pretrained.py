"""What the loaders of Hugging Face folders share."""

import json
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks.common.labels import Labels

# Naming the attention also stops a config.json from naming a kernel to fetch from the hub and run.
MODEL_OPTIONS = {"dtype": torch.float32, "attn_implementation": "eager"}


@dataclass(frozen=True)
class Checkpoint:
    """What a folder says about itself, from which its task is inferred."""

    architecture: str  # the class that transformers saved; empty if sentence-transformers' modules decide the output
    saved_as: str | None  # the class that sentence-transformers saved


def describe_checkpoint(source: Source) -> Checkpoint:
    saved_as = None
    if (source.path / "modules.json").exists():
        settings = source.path / "config_sentence_transformers.json"
        saved_as = json.loads(settings.read_bytes()).get("model_type") if settings.exists() else None
        if saved_as != "CrossEncoder":
            return Checkpoint("", "SentenceTransformer")
    return Checkpoint((read_config(source).architectures or [""])[0], saved_as)


def load_pretrained(model_class: Any, source: Source, subfolder: str = "", unused: tuple[str, ...] = ()) -> Any:
    """Weights whose names start with one of `unused` may be missing."""
    model, report = model_class.from_pretrained(
        source.path / subfolder, trust_remote_code=source.trust_remote_code, output_loading_info=True, **MODEL_OPTIONS
    )
    # transformers fills the gaps with random numbers, and only logs it.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise SourceError(
            f"the checkpoint has no weights for {', '.join(missing[:4])}, so {type(model).__name__} would answer at "
            "random; it was probably not trained for this task"
        )
    model.config.use_cache = False
    return model.eval()


def logits(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"logits": model(**inputs, return_dict=True).logits}


def labels_of(config: Any) -> dict[str, Any]:
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if config.problem_type == "regression":
        return Labels(labels=labels, activation="none").model_dump()
    independent = config.problem_type == "multi_label_classification" or len(labels) == 1
    return Labels(labels=labels, activation="sigmoid" if independent else "softmax").model_dump()


def read_config(source: Source) -> Any:
    return transformers.AutoConfig.from_pretrained(source.location, trust_remote_code=source.trust_remote_code)
