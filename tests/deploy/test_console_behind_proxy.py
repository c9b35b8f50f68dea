"""The console over HTTPS, behind a Traefik that adds a path prefix and refuses /metrics."""

import json
import subprocess

import trustme
import yaml
from playwright.sync_api import expect

from tests.deploy.support import background, free_port
from tests.support import tiny
from tests.support.browser import copied
from tests.support.server import serving, wait_until


def test_all_but_the_live_figures_works(page, tmp_path, cache):
    (authority := trustme.CA()).cert_pem.write_to_path(roots := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := str(tmp_path / "both.pem"))
    model, port = tiny.save_scaler(tmp_path / "m.onnx"), free_port()
    url = f"https://127.0.0.1:{port}/ml"
    with serving(model, "--provider", "cpu", "--root-path", "/ml", prepared=True, cache=cache) as server:
        route = {"service": "ortserve", "tls": {}}
        config = {
            "http": {
                "routers": {
                    "all": route | {"rule": "PathPrefix(`/ml`)", "middlewares": ["strip"]},
                    "metrics": route | {"rule": "Path(`/ml/metrics`)", "priority": 99, "middlewares": ["refuse"]},
                },
                "middlewares": {
                    "strip": {"stripPrefix": {"prefixes": ["/ml"]}},
                    "refuse": {"ipAllowList": {"sourceRange": ["192.0.2.0/24"]}},
                },
                "services": {"ortserve": {"loadBalancer": {"servers": [{"url": server.url}]}}},
            },
            "tls": {"stores": {"default": {"defaultCertificate": {"certFile": pem, "keyFile": pem}}}},
        }
        (tmp_path / "routes.yaml").write_text(yaml.safe_dump(config))
        flags = [f"--entrypoints.web.address=127.0.0.1:{port}", "--providers.file.filename=routes.yaml"]
        with background(
            tmp_path, "traefik", *flags, "--global.checknewversion=false", "--global.sendanonymoususage=false"
        ):
            health = ["curl", "--fail", "--cacert", roots, f"{url}/health/ready"]
            wait_until(lambda: not subprocess.run(health, capture_output=True).returncode)
            page.goto(url)  # as people type it, without the last slash
            page.get_by_role("button", name="Predict").click()
            expect(page.locator("#result")).to_contain_text("[[2, 2, 2]]")
            expect(page.locator("#no-metrics")).to_contain_text("/metrics cannot be read")
            expect(page.locator("#facts")).to_contain_text("ONNX Runtime on the CPU, FP32")
            expect(page.locator("#notice")).to_be_hidden()
            done = subprocess.run(f"{copied(page)} --cacert {roots}", shell=True, capture_output=True)
            assert json.loads(done.stdout)["predictions"] == [[2, 2, 2]]
            page.get_by_role("link", name="API").click()
            expect(page.get_by_text("/v1/embeddings")).to_be_visible()
