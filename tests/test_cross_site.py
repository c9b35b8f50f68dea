"""A server without an API key does not answer other sites' web pages."""

import pytest

from ortserve.config.server import load_settings
from ortserve.errors import ConfigError, ForbiddenError
from ortserve.web.cross_site import CrossSiteGuard
from tests.support import tiny
from tests.support.service import service_for

OTHER = "https://other.example"
EVERYWHERE = {"host": "0.0.0.0"}
PROXIED = {"host": "127.0.0.1:8000", "origin": "http://ml.example.org"}  # by a proxy that puts in its own `Host`


def check(flags, headers, path="/predict"):
    encoded = {name.encode(): value.encode() for name, value in headers.items()}
    CrossSiteGuard(load_settings(**flags)).require_allowed(encoded, path)


@pytest.mark.parametrize(
    ("flags", "headers"),
    [
        ({}, {}),
        *(({}, {"host": host}) for host in ("localhost", "LOCALHOST.:80", "a.localhost:1", "[::1]:80", "0.0.0.0:80")),
        ({}, {"host": "localhost:8000", "origin": "http://localhost:8000"}),
        ({}, PROXIED | {"sec-fetch-site": "same-origin"}),
        ({}, PROXIED | {"x-forwarded-host": "ml.example.org"}),
        ({}, PROXIED | {"x-ortserve-console": "1"}),
        ({"allowed_host": ["ml.example.org"]}, PROXIED),
        ({"allowed_host": ["https://ML.example.org:8443/"]}, {"host": "ml.example.org"}),
        ({"allowed_host": ["*"]}, {"host": "any.example"}),
        ({"cors_origin": [f"{OTHER}:443"]}, {"origin": OTHER, "sec-fetch-site": "cross-site"}),
        ({"cors_origin": ["*"]}, {"origin": "null"}),
        ({"api_key": "sesame"}, {"host": "ml.example.org", "origin": OTHER}),
        (EVERYWHERE, {"host": "box.example:8000", "origin": "http://box.example:8000"}),
        (EVERYWHERE | {"allowed_host": ["ortserve"]}, {"host": "192.0.2.7:8000"}),
    ],
    ids=str,
)
def test_own_pages_and_other_clients_are_let_in(flags, headers):
    check(flags, headers)


@pytest.mark.parametrize(
    ("flags", "headers", "advice"),
    [
        *(({}, {"host": host}, "host") for host in ("other.example", "localhost.other.example", "127.0.0.1.example")),
        ({"host": "localhost"}, {"host": "other.example:8000", "origin": "http://other.example:8000"}, "host"),
        ({"host": "::1"}, {"host": "other.example", "x-ortserve-console": "1"}, "host"),
        ({"cors_origin": ["*"]}, {"host": "other.example"}, "host"),
        (EVERYWHERE | {"allowed_host": ["ortserve"]}, {"host": "other.example"}, "host"),
        ({}, {"host": "localhost:8000", "origin": "http://localhost:3000"}, "origin"),
        ({}, {"origin": "null"}, "origin"),
        ({"allowed_host": ["localhost"]}, {"origin": "http://localhost:3", "sec-fetch-site": "same-site"}, "origin"),
        ({"allowed_host": ["*"]}, {"origin": OTHER}, "origin"),
        (EVERYWHERE, {"host": "192.0.2.7:8000", "origin": OTHER}, "origin"),
    ],
    ids=str,
)
def test_other_pages_are_refused_with_the_flag_that_lets_them_in(flags, headers, advice):
    with pytest.raises(ForbiddenError, match=f"--[a-z]+-{advice}$"):
        check(flags, headers)


def test_the_consoles_scripts_load_behind_a_proxy_that_replaces_the_host():
    check({}, PROXIED, "/console/main.js")


def test_the_variable_takes_several_names(monkeypatch):
    monkeypatch.setenv("ORTSERVE_ALLOWED_HOST", "ortserve, ML.example.org:80")
    assert load_settings().allowed_host == ("ortserve", "ml.example.org")


def test_a_pattern_is_refused_since_it_would_never_match():
    with pytest.raises(ConfigError, match=r"--allowed-host.*a whole name"):
        load_settings(allowed_host=["*.example.org"])


@pytest.mark.anyio
async def test_every_route_of_the_plain_app_refuses(tmp_path, cache):
    async with service_for(tiny.save_scaler(tmp_path / "m.onnx"), cache) as service, service.http as client:
        assert (await client.post("/predict/m", content='{"inputs": [[1, 2, 3]]}')).status_code == 200
        paths = (await client.get("/openapi.json")).json()["paths"]
        routes = [(method, path.replace("{model}", "m")) for path in paths for method in paths[path]]
        for headers in ({"Origin": OTHER, "Content-Type": "text/plain"}, {"Host": "other.example"}):
            for method, path in [*routes, ("get", "/"), ("get", "/metrics"), ("get", "/docs")]:
                assert (await client.request(method, path, headers=headers)).status_code == 403, path
