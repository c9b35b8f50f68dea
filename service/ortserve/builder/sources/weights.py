"""Loads the one state dict in a checkpoint that fits a model, whatever wraps or prefixes it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from ortserve.config.source import is_torchscript
from ortserve.errors import SourceError, first_line, quoted

_DEEPEST = 6
_WHOLE_FILE = "."
# torch.compile, activation checkpointing and FSDP may wrap any layer, so these can be anywhere in a key.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class _StateDict(NamedTuple):
    name: str  # its path in the file, then its keys' prefix, as in state_dict.model
    values: dict[str, Any]  # by the model's own keys


def load_weights(model: nn.Module, file: Path, key: str | None) -> str | None:
    """Returns a note that says which state dict it took, unless that is the whole file."""
    saved = _read(file)
    if not key:
        with suppress(Exception):
            model.load_state_dict(saved)
            return None
    found = list(_state_dicts(model, saved))
    if not found:
        held = quoted(list(saved), 200) if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
        raise SourceError(
            f"{file} does not fit the model, whose keys are such as {quoted(next(iter(model.state_dict()), ''))}; "
            f"it holds {held}"
        )
    named = [each for each in found if key in (None, each.name)]
    named = named or [each for each in found if f".{str(key).strip('.')}." in f".{each.name}."]
    if not named:
        raise SourceError(f"weights_key: {file} has no state dict {quoted(key)}; it has {_names(found)}")
    misfits = [_misfit(model, each.values) for each in named]
    fitting = [each for each, misfit in zip(named, misfits, strict=True) if not misfit]
    if not fitting:
        raise SourceError(f"{file} does not fit the model: {_place(named[0])}{misfits[0]}")
    chosen, *others = fitting
    if not all(_are_equal(chosen.values, each.values) for each in others):
        raise SourceError(
            f"{file} holds several state dicts that fit the model: {_names(fitting)}. Choose one in model.yaml, as in "
            f"`weights_key: {fitting[-1].name}`"
        )
    model.load_state_dict(chosen.values, strict=False)
    return f"its weights are the state dict {chosen.name!r} of {file.name}" if chosen.name != _WHOLE_FILE else None


def _read(file: Path) -> Any:
    if is_torchscript(file):
        raise SourceError(f"weights: {file} is a whole TorchScript model; name it as the `source`, without `weights`")
    if file.suffix.lower() == ".safetensors":
        try:
            return safetensors.torch.load_file(file)
        except Exception as error:
            raise SourceError(f"{file} cannot be read: {first_line(error)}") from error
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        objects = ""
        with suppress(Exception):
            if classes := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)):
                objects = f" (it also holds {quoted(classes, 200)})"
        raise SourceError(
            f"{file} is not a weights-only state dict{objects}, and other pickles are never loaded; "
            "save it with torch.save(model.state_dict(), path) or as safetensors"
        ) from error


def _state_dicts(model: nn.Module, saved: Any) -> Iterator[_StateDict]:
    """The state dicts in `saved` that have any of the model's keys, those with the most matches first."""
    own = {_WRAPPERS.sub("", key): key for key in model.state_dict()}
    if isinstance(model, nn.DataParallel):
        own = {key.removeprefix("module."): whole for key, whole in own.items()}
    counted = []
    for path, mapping in _mappings(saved, ()):
        plain = {_WRAPPERS.sub("", key): value for key, value in mapping.items() if isinstance(key, str)}
        matches: dict[str, int] = {}
        for key in plain:
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
                if key[start:] in own and isinstance(plain[key], torch.Tensor):
                    matches[key[:start]] = matches.get(key[:start], 0) + 1
        counted += [(count, path, prefix, plain) for prefix, count in matches.items()]
    counted.sort(key=lambda each: -each[0])
    for count, path, prefix, plain in counted:
        if 2 * count >= counted[0][0]:
            # A module may hold a whole copy of itself, such as its EMA.
            beside = (other for most, _, other, mapping in counted if mapping is plain and most >= count)
            copies = tuple(other for other in beside if len(other) > len(prefix))
            keys = (key for key in plain if key.startswith(prefix) and not key.startswith(copies))
            below = {key.removeprefix(prefix): plain[key] for key in keys}
            name = ".".join(filter(None, (*path, prefix.removesuffix(".")))) or _WHOLE_FILE
            yield _StateDict(name, {own.get(key, key): value for key, value in below.items()})


def _mappings(saved: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Mapping[Any, Any]]]:
    if isinstance(saved, Mapping):
        yield path, saved
    if len(path) < _DEEPEST and isinstance(saved, Mapping | list | tuple):
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _mappings(value, (*path, str(key)))


def _misfit(model: nn.Module, values: dict[str, Any]) -> str | None:
    """Why `values` does not fit the model, or None.

    The values are really loaded, since a layer may accept the keys of its older versions.
    """
    try:
        missing, unexpected = model.load_state_dict(values, strict=False)
    except RuntimeError as error:
        return " ".join(str(error).splitlines()[1:2] or [str(error)]).strip()[:400]
    own = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}
    loaded = {id(own[key]) for key in values.keys() & own.keys()}
    missing = [key for key in missing if id(own.get(key)) not in loaded]  # a tied weight may be saved only once
    # Numbers such as the epoch may stand right beside the weights.
    unexpected = [key for key in unexpected if isinstance(values[key], torch.Tensor)]
    problems = [
        f"{verb} {', '.join(map(quoted, keys[:3]))}{f' and {len(keys) - 3} more' * (len(keys) > 3)}"
        for verb, keys in (("it lacks", missing), ("the model has no place for", unexpected))
        if keys
    ]
    return "; ".join(problems) or None


def _are_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    tensors = [key for key in first.keys() & second.keys() if isinstance(first[key], torch.Tensor)]
    return all(torch.equal(first[key], second[key]) for key in tensors)


def _names(found: list[_StateDict]) -> str:
    return ", ".join(repr(each.name) for each in found[:10])


def _place(nearest: _StateDict) -> str:
    return f"the nearest state dict is {nearest.name!r}, and " if nearest.name != _WHOLE_FILE else ""
