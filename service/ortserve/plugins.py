"""Finds the modules of a package in which each module is one plug-in, so that no file has to list them."""

import pkgutil
from importlib.util import find_spec


def plugin_names(package: str) -> list[str]:
    """As users write them, with hyphens. Subpackages and modules that start with `_` are not plug-ins."""
    spec = find_spec(package)  # which does not import it
    assert spec
    modules = pkgutil.iter_modules(spec.submodule_search_locations)
    return [each.name.replace("_", "-") for each in modules if not each.ispkg and not each.name.startswith("_")]


def plugin_module(package: str, name: str) -> str:
    return f"{package}.{name.replace('-', '_')}"
