"""Opens a model with sentence-transformers, and refuses one that it would not open faithfully."""

from pathlib import Path
from typing import Any

from ortserve.builder.originals.base import require_weights
from ortserve.builder.originals.pretrained import (
    MODEL_OPTIONS,
    describe_checkpoint,
    load_pretrained,
    merge_adapters,
    read_json,
)
from ortserve.builder.tasks._text import check_limit_without_weights, real_limit
from ortserve.config.source import Source
from ortserve.errors import ConfigError, SourceError

STANFORD_COLBERT = "HF_ColBERT"  # the architecture in such a config.json
_PYLATE_DENSE = "pylate.models.Dense.Dense"  # sentence-transformers loads it as its own
_MODULES = (
    *("Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"),
    *("LogitScore", "MLMTransformer", "SpladePooling", "SparseAutoEncoder", "MultiVectorMask"),
)


def has_saved_modules(folder: Path) -> bool:
    return (folder / "modules.json").exists()


def saved_class(source: Source) -> str | None:
    """The class that sentence-transformers saved, or the one with which it opens what PyLate or Stanford's did."""
    checkpoint = describe_checkpoint(source)
    is_pylates = any(module["type"] == _PYLATE_DENSE for module in read_json(source.path / "modules.json"))
    is_colbert = is_pylates or checkpoint.saved_as == "ColBERT" or checkpoint.architecture == STANFORD_COLBERT
    return "MultiVectorEncoder" if is_colbert else checkpoint.saved_as


class SavedModel:
    def __init__(self, class_name: str, source: Source) -> None:
        """`class_name` is that of the library's class for the model, such as CrossEncoder."""
        _require_supported_modules(source, class_name)
        if saved_limit := read_json(source.path / "sentence_bert_config.json").get("max_seq_length"):
            check_limit_without_weights(source, saved_limit)
        require_weights(source)
        self.class_name = class_name
        self.source = source
        self.model = self.open()
        encoder = merge_adapters(self.model[0].auto_model)
        _require_all_weights(encoder, source)
        encoder.config.use_cache = False

    def open(self) -> Any:
        """A new instance, with the prompts and the limit that the config adds."""
        import sentence_transformers  # takes seconds, and only these tasks need it

        source = self.source
        model = getattr(sentence_transformers, self.class_name)(
            source.location, device="cpu", trust_remote_code=source.trust_remote_code, model_kwargs=dict(MODEL_OPTIONS)
        ).eval()
        if source.pooling and not has_saved_modules(source.path):
            model[1] = type(model[1])(model.get_embedding_dimension(), source.pooling)
        _limit_transformer(model[0], source)
        model.prompts |= source.prompts
        model.default_prompt_name = source.default_prompt or model.default_prompt_name
        return model


def _limit_transformer(module: Any, source: Source) -> None:
    module.max_seq_length = real_limit(module.auto_model, module.tokenizer, source)
    if not source.max_length:
        return
    if module.query_expansion and source.max_length < (length := module.query_expansion["length"]):
        raise ConfigError(f"max_length is {source.max_length}, but the model expands each query to {length} tokens")
    module.document_length = None
    module.query_length = min(module.query_length or source.max_length, source.max_length)


def _require_supported_modules(source: Source, class_name: str) -> None:
    if (saved_as := saved_class(source)) not in (None, class_name):
        raise SourceError(
            f"it was saved as a {saved_as}, and as a {class_name} it would lose its modules; name no `task`"
        )
    for module in read_json(source.path / "modules.json"):
        path = module["type"].split(".")
        if module["type"] != _PYLATE_DENSE and (path[0] != "sentence_transformers" or path[-1] not in _MODULES):
            raise SourceError(f"the module {module['type']} is not supported, only {', '.join(_MODULES)}")


def _require_all_weights(encoder: Any, source: Source) -> None:
    """sentence-transformers does not report missing or unused weights. It never uses a bare model's pooler."""
    subfolder = (read_json(source.path / "modules.json") or [{"path": ""}])[0]["path"]
    model_class = type(encoder)
    if STANFORD_COLBERT in (encoder.config.architectures or ()):  # its file also holds the Dense module's weights
        own = {"_keys_to_ignore_on_load_unexpected": [r"^linear\.weight$"], "__module__": model_class.__module__}
        model_class = type(model_class.__name__, (model_class,), own)
    load_pretrained(model_class, source, subfolder=subfolder, unused=("pooler.",))
