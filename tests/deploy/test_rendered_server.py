"""A real server, started as the chart would start it and scraped by a real Prometheus."""

import json
import math
import re
import sys

import httpx
import pytest
import tritonclient.grpc

from ortserve.config.server import Settings
from tests.deploy.support import CHART, background, free_port, rendered, run, the, wait_for_200
from tests.support import tiny
from tests.support.server import COMMAND, environment, wait_until

KEY = {"Authorization": "Bearer sesame"}
KEYS_FILE = "narrow: {key: other, models: [m]}\nwide: {key: sesame}"
SERIES = 'job="ortserve",namespace="t",model="m"'
# For each alert: series on which it fires, and series on which it must not.
ALERT_CASES = {
    "OrtserveDown": (
        "model_ready",
        {'pod="a"': "1x9 stale", 'pod="b"': "1x9 stale"},
        {'pod="a"': "1x9 stale", 'pod="b"': "0x9 1x20"},
    ),
    "OrtserveDeviceFailed": ("device_failures_total", {"": "0x23 1x6"}, {"": "0x3 1x26"}),
    "OrtserveErrors": (
        "requests_total",
        {'status="200"': "0+90x30", 'status="500"': "0+9x30"},
        {'status="200"': "0+90x30", 'status="422"': "0+9x30"},
    ),
    "OrtserveShedding": (
        "requests_total",
        {'status="200"': "0+90x30", 'status="429"': "0+9x30"},
        {'status="200"': "0+900x30", 'status="429"': "0+1x30"},
    ),
    "OrtserveSlow": (
        "answer_seconds_bucket",
        {'le="0.25"': "0+1x30", 'le="0.5"': "0+9x30", 'le="+Inf"': "0+9x30"},
        {'le="0.25"': "0+9x30", 'le="+Inf"': "0+9x30"},
    ),
    "OrtserveLoadFailed": ("model_load_failed", {"": "1x30"}, {"": "0x30"}),
    "OrtserveRolloutStopped": ("rollout_stopped", {'reason="disagreement"': "1x30"}, {'reason="errors"': "1x9 stale"}),
    "OrtserveRolloutUnchecked": ("rollout_unchecked", {"": "1x30"}, {"": "1x9 0x20"}),
    "OrtserveStoreUnreachable": ("store_failures", {"": "1x30"}, {"": "0x20 1x3 0x7"}),
    "OrtserveOnFallback": ("model_on_fallback", {"": "1x30"}, {"": "0x30"}),
    "OrtserveModelsThrashing": ("model_thrashes_total", {"": "0+3x30"}, {"": "0x18 40x11"}),
    "OrtserveKeysFileBroken": ("keys_file_broken", {"": "1x30"}, {"": "1x9 0x20"}),
}


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    source = str(tiny.save_scaler(tmp_path_factory.mktemp("model") / "m.onnx"))
    versions = {"v1": {}, "next": {"shadow": 1}}
    values = {
        "models": {
            "m": {"source": source, "load": "at-start", "batching": {"max_size": 4}, "versions": versions},
            "rare": {"source": source},
        },
        "load": "on-demand",
        "maxModelMemory": "1GB",
        "idleSeconds": 600,
        "keysFile": {"existingSecret": "keys"},
        "server": {"drainSeconds": 1},
        "grpc": {"enabled": True, "port": 81},
        "networkPolicy": {"enabled": True},
        "extraEnv": [
            {"name": "ORTSERVE_CORS_ORIGIN", "value": "https://app.example.org"},
            {"name": "ORTSERVE_TRUSTED_PROXY", "value": "10.42.0.0/16"},
        ],
        "autoscaling": {"mode": "queue", "prometheusUrl": "http://prometheus:9090"},
        "monitoring": {"enabled": True, "p99Seconds": 0.3},
    }
    return rendered(values, "--values", CHART / "values-cpu.yaml")


def variables(container):
    return {each["name"]: each.get("value", "sesame\n") for each in container["env"]}  # the Secret, as `echo` writes it


@pytest.fixture(scope="module")
def grpc_port():
    return free_port()


@pytest.fixture(scope="module")
def metrics_port():
    return free_port()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pod")


@pytest.fixture(scope="module")
def url(objects, grpc_port, metrics_port, root):
    """Does a kubelet's work: mounts become folders under `root`, and the pod's port a free one on loopback."""
    port, pod = free_port(), the("Deployment", objects)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for volume in pod["volumes"]:
        for item in volume.get("configMap", {}).get("items", []):
            (file := root / mounts[volume["name"]][1:] / item["path"]).parent.mkdir(parents=True)
            file.write_text(the("ConfigMap", objects)["data"][item["key"]])
        for item in volume.get("secret", {}).get("items", []):
            (file := root / mounts[volume["name"]][1:] / item["path"]).parent.mkdir(parents=True)
            file.write_text(KEYS_FILE)

    def mounted(value):
        assert not value.startswith("/") or value.startswith(tuple(mounts.values()))
        return f"{root}{value}" if value.startswith("/") else value

    env = {name: mounted(value) for name, value in variables(container).items()}
    assert (env["ORTSERVE_HOST"], int(env["ORTSERVE_PORT"])) == ("0.0.0.0", container["ports"][0]["containerPort"])
    env |= {"ORTSERVE_HOST": "127.0.0.1", "ORTSERVE_PORT": str(port), "ORTSERVE_GRPC_PORT": str(grpc_port)}
    assert {"name": "metrics", "containerPort": int(env["ORTSERVE_METRICS_PORT"])} in container["ports"]
    env["ORTSERVE_METRICS_PORT"] = str(metrics_port)
    with background(root, *COMMAND, *map(mounted, container["args"]), env=environment(root, env)) as process:
        wait_for_200(f"http://127.0.0.1:{port}{container['startupProbe']['httpGet']['path']}")
        yield f"http://127.0.0.1:{port}"
    assert process.returncode == 0


def test_grpc_is_reached_through_the_service_and_the_network_policy(objects, url, grpc_port):
    (container,) = the("Deployment", objects)["spec"]["template"]["spec"]["containers"]
    (offered,) = (each for each in the("Service", objects)["spec"]["ports"] if each["port"] == 81)
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports[offered["targetPort"]] == int(variables(container)["ORTSERVE_GRPC_PORT"])
    assert {"port": offered["targetPort"]} in the("NetworkPolicy", objects)["spec"]["ingress"][0]["ports"]
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client:
        assert client.is_model_ready("m", headers={"authorization": KEY["Authorization"]})


def test_the_probes_need_no_key_and_the_values_reach_the_server(objects, url, metrics_port):
    pod = the("Deployment", objects)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for kind in ("liveness", "readiness"):
        assert httpx.get(url + container[f"{kind}Probe"]["httpGet"]["path"]).status_code == 200
    path = the("ServiceMonitor", objects)["spec"]["endpoints"][0]["path"]
    assert [httpx.get(each + path).status_code for each in (f"http://127.0.0.1:{metrics_port}", url)] == [200, 401]
    assert httpx.get(f"{url}/models", headers=KEY).json()["memory"]["CPU"]["limit_bytes"] == 10**9
    assert httpx.get(f"{url}/models/m").status_code == 401
    assert httpx.get(f"{url}/models/m", headers=KEY).json()["batching"]["max_size"] == 4
    env = {name.removeprefix("ORTSERVE_").lower(): value for name, value in variables(container).items()}
    assert env.keys() <= Settings.model_fields.keys()
    assert (
        pod["terminationGracePeriodSeconds"]
        > int(env["drain_seconds"]) + int(env["upload_seconds"]) + int(env["timeout_ms"]) / 1000
    )


@pytest.mark.parametrize("key", ["keysFile", "apiKey"])
def test_helm_test_makes_a_prediction(url, root, key):
    (container,) = the("Pod", rendered({key: {"existingSecret": "keys"}}))["spec"]["containers"]
    env = {name: f"{root}{value}" if value.startswith("/") else value for name, value in variables(container).items()}
    assert env["URL"] == "http://ortserve:80"
    output = run(sys.executable, *container["command"][1:], env=env | {"URL": url})
    assert output == "m: [2.0, 2.0, 2.0]\nrare: [2.0, 2.0, 2.0]\n"


def test_every_dashboard_alert_and_autoscaling_query_has_data(objects, url, metrics_port, tmp_path):
    dashboard = next(each for each in objects if each["metadata"]["name"].endswith("dashboard"))
    queries = [
        target["expr"]
        for panel in json.loads(dashboard["data"]["ortserve.json"])["panels"]
        for target in panel["targets"]
    ]
    for name, value in {"$job": "ortserve", "$namespace": ".*", "$model": ".*", "$__rate_interval": "1m"}.items():
        queries = [query.replace(name, value) for query in queries]
    queries += [
        re.sub(r"[<>][\s\d.]+$", "", rule["expr"])
        for rule in the("PrometheusRule", objects)["spec"]["groups"][0]["rules"]
    ]
    queries.append(the("ScaledObject", objects)["spec"]["triggers"][0]["metadata"]["query"])
    target = {"targets": [f"127.0.0.1:{metrics_port}"], "labels": {"namespace": "t"}}
    (relabeling,) = the("ServiceMonitor", objects)["spec"]["endpoints"][0]["relabelings"]
    job = {"job_name": relabeling["replacement"], "scrape_interval": "1s", "static_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"

    def has_data(query):
        for model in ("m", "rare"):
            httpx.post(f"{url}/predict/{model}", json={"inputs": [[1, 2, 3]]}, headers=KEY).raise_for_status()
        result = httpx.get(f"http://{address}/api/v1/query", params={"query": query}).raise_for_status().json()
        return any(math.isfinite(float(series["value"][1])) for series in result["data"]["result"])

    with background(tmp_path, "prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"):
        wait_for_200(f"http://{address}/-/ready")
        wait_until(
            lambda: has_data("sum(rate(ortserve_requests_total[1m])) > 0") and has_data("count_over_time(up[1m]) > 3")
        )
        assert [query for query in queries if not has_data(query)] == []
    run("promtool", "check", "metrics", input=httpx.get(f"{url}/metrics", headers=KEY).text)


def test_each_alert_fires_when_it_should_and_not_otherwise(objects, tmp_path):
    rules, tests = the("PrometheusRule", objects)["spec"], []
    assert {rule["alert"] for rule in rules["groups"][0]["rules"]} == ALERT_CASES.keys()
    for rule in rules["groups"][0]["rules"]:
        metric, *cases = ALERT_CASES[rule["alert"]]
        firing = {"labels": "{}", "value": 1}
        for series, expected in zip(cases, ([firing], []), strict=True):
            inputs = [
                {"series": f"ortserve_{metric}{{{SERIES},{labels}}}", "values": values}
                for labels, values in series.items()
            ]
            query = f'count(ALERTS{{alertname="{rule["alert"]}",alertstate="firing"}})'
            tests.append(
                {
                    "interval": "1m",
                    "input_series": inputs,
                    "promql_expr_test": [{"expr": query, "eval_time": "25m", "exp_samples": expected}],
                }
            )
    (tmp_path / "rules.yml").write_text(json.dumps(rules))
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yml")


@pytest.mark.parametrize("ready", [None, "0x30", "0 stale 0 stale 0 stale"], ids=["never", "loading", "restarting"])
def test_the_down_alert_names_its_release_and_ignores_other_releases(objects, tmp_path, ready):
    inputs = [{"series": 'ortserve_model_ready{job="ortserve",namespace="other"}', "values": "1x30"}]
    inputs += [{"series": f"ortserve_model_ready{{{SERIES}}}", "values": ready}] if ready else []
    check = {
        "expr": 'count by (job, namespace) (ALERTS{alertname="OrtserveDown",alertstate="firing"})',
        "eval_time": "4m",
        "exp_samples": [{"labels": '{job="ortserve",namespace="t"}', "value": 1}],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (tmp_path / "rules.yml").write_text(json.dumps(the("PrometheusRule", objects)["spec"]))
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yml")
