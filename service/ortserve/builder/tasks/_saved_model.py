"""Opens a model with sentence-transformers, and refuses one that it would not open faithfully."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ortserve.builder.originals.base import require_weights
from ortserve.builder.originals.pretrained import (
    MODEL_OPTIONS,
    describe_checkpoint,
    load_pretrained,
    merge_adapters,
    read_json,
    spare_attention_memory,
)
from ortserve.builder.tasks._text import check_limit_without_weights, limit_within, real_limit
from ortserve.config.source import Source
from ortserve.errors import ConfigError, SourceError
from ortserve.tasks.common.sides import InputType

STATIC_LENGTH = 2**15  # tokens. The library reads any number, but a row holds a vector for each while it runs
STANFORD_COLBERT = "HF_ColBERT"  # the architecture in such a config.json
_PYLATE_DENSE = "pylate.models.Dense.Dense"  # sentence-transformers loads it as its own
_ROUTERS = ("Router", "Asym")  # the second is its former name
_TABLES = ("StaticEmbedding", "SparseStaticEmbedding")
_TRANSFORMERS = ("Transformer", "MLMTransformer")
_MODULES = (
    *_TRANSFORMERS,
    *_TABLES,
    *_ROUTERS,
    *("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"),
    *("LogitScore", "SpladePooling", "SparseAutoEncoder", "MultiVectorMask"),
)


def has_saved_modules(folder: Path) -> bool:
    return (folder / "modules.json").exists()


def saved_class(source: Source) -> str | None:
    """The model's sentence-transformers class. Models of PyLate and Stanford's ColBERT open as MultiVectorEncoder."""
    checkpoint = describe_checkpoint(source)
    is_pylates = any(module["type"] == _PYLATE_DENSE for module in read_json(source.path / "modules.json"))
    is_colbert = is_pylates or checkpoint.saved_as == "ColBERT" or checkpoint.architecture == STANFORD_COLBERT
    return "MultiVectorEncoder" if is_colbert else checkpoint.saved_as


def is_table(module: Any) -> bool:
    return type(module).__name__ in _TABLES


def is_dense_table(module: Any) -> bool:
    return type(module).__name__ == "StaticEmbedding"


class SavedModel:
    def __init__(self, class_name: str, source: Source) -> None:
        """`class_name` is that of the library's class for the model, such as CrossEncoder."""
        _require_supported_modules(source, class_name)
        if saved_limit := read_json(source.path / "sentence_bert_config.json").get("max_seq_length"):
            check_limit_without_weights(source, saved_limit)
        require_weights(source)
        self.class_name = class_name
        self.source = source
        self.model = self._open()
        subfolders = [path for path, name in _saved_modules(source) if _short(name) in _TRANSFORMERS]
        for module, subfolder in zip(_transformers(self.model), subfolders or [""], strict=False):
            encoder = merge_adapters(module.auto_model)
            _require_all_weights(encoder, source, subfolder)
            encoder.config.use_cache = False

    def open_reference(self) -> Any:
        model = self._open()
        for module in _transformers(model):
            spare_attention_memory(module.auto_model)
        return model

    def _open(self) -> Any:
        """A new instance, with the prompts and the limit that the config adds."""
        import sentence_transformers  # takes seconds, and only these tasks need it

        source = self.source
        model = getattr(sentence_transformers, self.class_name)(
            source.location, device="cpu", trust_remote_code=source.trust_remote_code, model_kwargs=dict(MODEL_OPTIONS)
        ).eval()
        if source.pooling and not has_saved_modules(source.path):
            model[1] = type(model[1])(model.get_embedding_dimension(), source.pooling)
        for module in _transformers(model):
            _limit_transformer(module, source)
        for table in filter(is_table, model.modules()):
            _limit_table(table.float(), source)  # the library keeps a table in the precision of its file
        model.prompts |= source.prompts
        model.default_prompt_name = source.default_prompt or model.default_prompt_name
        return model

    def modules_for(self, side: InputType | None) -> tuple[Any, ...]:
        """The modules that a text of this side (query, document or neither) passes through."""
        return tuple(_routed(self.model, side))


def _routed(modules: Iterable[Any], side: InputType | None) -> Iterator[Any]:
    for module in modules:
        if type(module).__name__ in _ROUTERS:
            yield from _routed(module.sub_modules[_route_of(module, side)], side)
        else:
            yield module


def _route_of(router: Any, side: InputType | None) -> str:
    """The route for `side`, looked up in the order that the library's Router documents."""
    mapped = map(router.route_mappings.get, ((side, "text"), (side, None), (None, "text"), (None, None)))
    for name in (*mapped, side, "text", None if side else router.default_route):
        if name in router.sub_modules:
            return str(name)
    lack = f"a {side}; save it with `route_mappings`" if side else "any text; save it with a `default_route`"
    raise SourceError(f"its Router has the routes {', '.join(router.sub_modules)}, and none is for {lack}")


def _transformers(model: Any) -> list[Any]:
    from sentence_transformers.base.modules import Transformer  # DistilBERT has a class of that name too

    return [module for module in model.modules() if isinstance(module, Transformer)]


def _limit_table(table: Any, source: Source) -> None:
    if not is_dense_table(table):
        table.tokenizer.model_max_length = limit_within([table.tokenizer.model_max_length], source)
    elif stated := table.tokenizer.truncation:
        table.tokenizer.enable_truncation(limit_within([stated["max_length"]], source), direction=stated["direction"])
    else:
        table.tokenizer.enable_truncation(source.max_length or STATIC_LENGTH)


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
    for _, name in _saved_modules(source):
        if name != _PYLATE_DENSE and not (name.startswith("sentence_transformers.") and _short(name) in _MODULES):
            raise SourceError(f"the module {name} is not supported, only {', '.join(_MODULES)}")


def _saved_modules(source: Source) -> list[tuple[str, str]]:
    """The subfolder and full class name of each module, in order, including the modules inside a Router."""

    def with_routes(path: str, name: str) -> Iterator[tuple[str, str]]:
        yield path, name
        if _short(name) in _ROUTERS:
            folder = source.path / path
            config = read_json(folder / "router_config.json") or read_json(folder / "config.json")
            for key in dict.fromkeys(key for route in config["structure"].values() for key in route):
                yield from with_routes(str(Path(path, key)), config["types"][key])

    listed = read_json(source.path / "modules.json")
    return [each for module in listed for each in with_routes(module["path"], module["type"])]


def _short(class_name: str) -> str:
    return class_name.rpartition(".")[2]


def _require_all_weights(encoder: Any, source: Source, subfolder: str) -> None:
    """sentence-transformers does not report missing or unused weights. It never uses a bare model's pooler."""
    model_class = type(encoder)
    if STANFORD_COLBERT in (encoder.config.architectures or ()):  # its file also holds the Dense module's weights
        own = {"_keys_to_ignore_on_load_unexpected": [r"^linear\.weight$"], "__module__": model_class.__module__}
        model_class = type(model_class.__name__, (model_class,), own)
    load_pretrained(model_class, source, subfolder=subfolder, unused=("pooler.",))
