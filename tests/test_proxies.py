"""Behind a proxy, and called from a page of another origin."""

import json

import pytest

from tests.support import tiny
from tests.support.server import serving

PAGE, BODY = "https://app.example.org", {"inputs": [[1, 2, 3]]}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny.save_scaler(tmp_path_factory.mktemp("proxied") / "m.onnx")


@pytest.fixture(scope="module")
def proxied(file, cache):
    flags = ["--root-path", "ml/", "--cors-origin", f"{PAGE.upper()}/", "--log-format", "json", "--provider", "cpu"]
    with serving(file, *flags, "--allowed-host", "ml.example.org", prepared=True, cache=cache) as running:
        yield running


def logged_client(server):
    server.http.post("/predict", json=BODY, headers={"X-Forwarded-For": "203.0.113.7", "X-Request-ID": "who"})
    return json.loads(server.wait_for_log('.*"request_id": ?"who".*')[0])["client"]


@pytest.mark.parametrize("prefix", ["", "/ml"])
def test_routes_answer_whether_or_not_the_proxy_takes_its_prefix_off(proxied, prefix):
    assert proxied.http.post(f"{prefix}/predict/m", json=BODY).json()["predictions"] == [[2, 4, 6]]
    assert proxied.http.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/ml"}]
    assert "/ml/openapi.json" in proxied.http.get(f"{prefix}/docs").text


def test_only_the_named_origin_may_call_from_a_page(proxied):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert proxied.http.options("/predict", headers=asking | {"Origin": PAGE}).status_code == 200
    for origin, status, allowed in ((PAGE, 200, PAGE), ("https://other.example.org", 403, None)):
        response = proxied.http.post("/predict", json=BODY, headers={"Origin": origin})
        assert (response.status_code, response.headers.get("Access-Control-Allow-Origin")) == (status, allowed)


@pytest.mark.parametrize(("host", "status"), [("ml.example.org", 200), ("other.example.org", 403)])
def test_only_the_named_host_is_answered(proxied, host, status):
    assert proxied.http.post("/predict", json=BODY, headers={"Host": host}).status_code == status


def test_forwarded_headers_count_only_from_a_trusted_proxy(proxied, file, cache):
    assert logged_client(proxied) == "203.0.113.7"
    flags = ["--trusted-proxy", "192.0.2.0/24", "--log-format", "json", "--provider", "cpu"]
    with serving(file, *flags, cache=cache) as wary:
        assert logged_client(wary) == "127.0.0.1"


@pytest.mark.parametrize("route", ["/health/live", "/health/ready", "/v2/health/ready"])
def test_health_answers_head(proxied, route):
    response = proxied.http.head(route)
    assert (response.status_code, response.content) == (200, b"")
