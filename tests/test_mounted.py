"""`ortserve.Server` inside another program's ASGI app."""

import asyncio
import threading

import fastapi
import httpx
import pytest
import uvicorn

import ortserve
from ortserve.errors import ConfigError
from ortserve.runtime.session import Session
from ortserve.web.server import listen
from tests.support import tiny
from tests.support.fakes import until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("own_cache")]

BODY = {"inputs": [[1, 2, 3]]}


@pytest.fixture
def folder(tmp_path):
    config = "source: m.onnx\nbatching: {max_wait_ms: 1}"
    return tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, config)


def host_of(server):
    app = fastapi.FastAPI(lifespan=server.lifespan)
    app.mount("/ml", server.app)

    @app.middleware("http")
    async def mark(request, call_next):
        response = await call_next(request)
        response.headers["x-team"] = "search"
        return response

    return app


def client_of(app, root_path=""):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app, root_path=root_path), base_url="http://shop.example")


async def test_every_kind_of_route_works_below_a_mount_and_behind_its_middleware(folder):
    server = ortserve.Server(folder, provider="cpu")
    async with client_of(host_of(server)) as client:
        for _ in range(2):  # as a program's tests start it again and again
            assert "lifespan" in (await client.get("/ml/models")).json()["error"]["message"]
            async with server.lifespan():
                reply = await client.post("/ml/predict/m", json=BODY)
                assert (reply.json()["predictions"], reply.headers["x-team"]) == ([[2, 4, 6]], "search")
                for path in ("/health/ready", "/models/m", "/v2/models/m", "/metrics", "/docs", "/console/main.js"):
                    assert (await client.get(f"/ml{path}")).status_code == 200, path
                assert (await client.get("/ml/openapi.json")).json()["servers"] == [{"url": "/ml"}]
                assert '<base href="/ml/" />' in (await client.get("/ml/")).text
                assert (await client.get("/ml/predict")).status_code == 405
                assert (await client.post("/ml/predict/other", json=BODY)).json()["error"]["code"] == "unknown_model"


@pytest.mark.parametrize("prefix", ["/ml", "/api/ml"])
async def test_the_outer_app_may_be_behind_a_proxy_that_takes_its_prefix_off_or_not(folder, prefix):
    server = ortserve.Server(folder, provider="cpu")
    async with server.lifespan(), client_of(host_of(server), root_path="/api") as client:
        assert (await client.post(f"{prefix}/predict/m", json=BODY)).json()["predictions"] == [[2, 4, 6]]
        assert '<base href="/api/ml/" />' in (await client.get(f"{prefix}/")).text


@pytest.mark.parametrize("has_more_middleware", [False, True])
async def test_a_middleware_may_read_the_body_and_give_it_again_whenever_it_is_asked(folder, has_more_middleware):
    server = ortserve.Server(folder, provider="cpu")
    inner = host_of(server) if has_more_middleware else server.app
    asked = []

    async def replaying(scope, receive, send):
        body = await fastapi.Request(scope, receive).body()

        async def again():
            asked.append(scope["path"])
            assert len(asked) < 100  # or else it would keep the event loop for ever
            return {"type": "http.request", "body": body}

        await inner(scope, again, send)

    async with server.lifespan(), client_of(replaying) as client:
        reply = await client.post("/ml/predict/m" if has_more_middleware else "/predict/m", json=BODY)
    assert (reply.status_code, len(asked)) == (200, 2)


async def test_keywords_are_the_flags(folder):
    server = ortserve.Server(folder, provider="cpu", api_key="sesame", name="shop", max_inputs=1)
    async with server.lifespan(), client_of(server.app) as client:
        assert (await client.post("/predict/shop", json=BODY)).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        assert (await client.post("/predict/shop", json=BODY)).status_code == 200
        assert (await client.post("/predict/shop", json={"inputs": [[1, 2, 3]] * 2})).status_code == 413
    for keyword, message in (("precison", "no keyword 'precison'"), ("port", "port has no effect")):
        with pytest.raises(ConfigError, match=message):
            ortserve.Server(folder, **{keyword: 1})


async def test_a_model_that_fails_to_load_stops_the_start(folder):
    (folder / "m.onnx").write_text("junk")
    with pytest.raises(ortserve.OrtserveError, match=r"m failed to load: .*not an ONNX model"):
        async with ortserve.Server(folder, provider="cpu").lifespan():
            pass


@pytest.mark.parametrize("prefix", ["", "/ml"])
async def test_on_plain_uvicorn_a_caller_that_leaves_is_noticed_and_a_foreign_host_refused(folder, monkeypatch, prefix):
    server, go, real_run = ortserve.Server(folder, provider="cpu"), threading.Event(), Session.run
    app = server.app
    if prefix:
        (app := fastapi.FastAPI(lifespan=server.lifespan)).mount(prefix, server.app)
    plain = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(plain._serve([listener]))  # `serve` would take over the signals
        await until(lambda: plain.started)
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}") as client:
            assert (await client.post("/predict", json=BODY)).json()["predictions"] == [[2, 4, 6]]
            assert (await client.post("/predict", json=BODY, headers={"Host": "other.example"})).status_code == 403
            monkeypatch.setattr(Session, "run", lambda session, inputs: go.wait(30) and real_run(session, inputs))
            with pytest.raises(httpx.ReadTimeout):
                await client.post("/predict", json=BODY, timeout=0.2)
            async with asyncio.timeout(10):
                while 'status="499"' not in (await client.get("/metrics")).text:
                    await asyncio.sleep(0.01)
            go.set()
        plain.should_exit = True
        await serving
