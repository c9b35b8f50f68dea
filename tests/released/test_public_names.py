"""public_names.json lists what commit fd4ca56 released. More may be added to the code; nothing listed may go."""

import enum
import inspect
import json
import os
import pkgutil
import shutil
from itertools import takewhile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ortserve.config.server import Settings
from tests.released.conftest import FIXTURES
from tests.support.server import ortserve, wait_until

NAMES = json.loads(Path(__file__).with_name("public_names.json").read_bytes())
KINDS = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def parameters(function):
    """As in a `def`, such as ["x", "y=1", "*", "z=None"]."""
    written = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in written):
            written.append("*")
        default = each.default
        shown = default.name if isinstance(default, enum.Enum) else getattr(default, "__name__", repr(default))
        mark = {each.POSITIONAL_ONLY: "/", each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        written.append(mark + each.name + ("" if default is each.empty else f"={shown}"))
    return written


def assert_takes_the_same_calls(now, before, name):
    now = [word.partition("=")[0] if word.partition("=")[0] in before else word for word in now]  # gained a default
    positional = list(takewhile(lambda word: not word.startswith("*"), before))
    assert now[: len(positional)] == positional, name
    assert set(before) - {"*"} <= set(now), name
    assert all("=" in word or word.startswith("*") for word in set(now) - set(before)), f"{name} requires more"


def fields(value, path=""):
    """Each place in a JSON value, alone and with its kind; or with its value, where clients branch on that."""
    found = {path}
    if value is not None:
        is_word = path.endswith((".code", ".type", ".state", ".status", ".object"))
        found.add(f"{path}={value}" if is_word else f"{path}:{KINDS[type(value)]}")
    if isinstance(value, dict):
        found.update(*(fields(each, f"{path}.{key}") for key, each in value.items()))
    elif isinstance(value, list):
        found.update(*(fields(each, f"{path}[]") for each in value))
    return found


def send(client, request, **headers):
    """`request` is a method, a path, and maybe a body."""
    method, path, *body = request.split(" ", 2)
    return client.request(method, path, content="".join(body), headers=headers)


def assert_answers(response, recorded):
    assert response.status_code == recorded["status"], response.text
    assert response.headers["content-type"].startswith(recorded["type"])
    if "fields" in recorded:
        assert set(recorded["fields"].split()) - fields(response.json()) == set()


@pytest.mark.parametrize("module", NAMES["python"])
def test_python_names(module):
    exported = getattr(pkgutil.resolve_name(module), "__all__", [])
    for name, before in NAMES["python"][module].items():
        assert name.partition(".")[0] in exported
        found = pkgutil.resolve_name(f"{module}:{name}")
        if isinstance(before, list):
            assert_takes_the_same_calls(parameters(found), before, name)
        elif before is not None:
            assert found.value == before, name


def test_the_version_is_an_attribute():
    assert pkgutil.resolve_name("ortserve:__version__")


@pytest.mark.parametrize("command", NAMES["commands"])
def test_commands_and_flags(command, cache):
    """An unknown command or flag is refused before --help is looked at."""
    result = ortserve(*command.split(), "--help", cache=cache)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("variable", NAMES["variables"])
def test_variables(variable, monkeypatch):
    for name in [name for name in os.environ if name.startswith("ORTSERVE_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(FIXTURES)  # some must name a file
    unset = Settings()
    monkeypatch.setenv(variable, NAMES["variables"][variable])
    assert Settings().model_dump() != unset.model_dump()


@pytest.mark.parametrize("route", NAMES["routes"])
def test_routes(released, route):
    assert_answers(send(released.http, route), NAMES["routes"][route])


@pytest.mark.parametrize("route", NAMES["routes without the key"])
def test_routes_without_the_key(released, route):
    assert_answers(send(released.http, route, Authorization=""), NAMES["routes without the key"][route])


def test_metrics_and_their_labels(released, bundles):
    released.predict("classifier", "good")
    shutil.copytree(FIXTURES / "bundles/fixed", bundles / ".added").rename(bundles / "added")
    wait_until(lambda: released.metric("ortserve_reloads_total", model="added", outcome="succeeded"), 20)
    families = text_string_to_metric_families(released.http.get("/metrics").text)
    found = {sample.name: {family.type, *sample.labels} for family in families for sample in family.samples}
    for name, type_and_labels in NAMES["metrics"].items():
        if not name.startswith("ortserve_process_") or Path("/proc").exists():
            assert set(type_and_labels) <= found.get(name, set()), name
