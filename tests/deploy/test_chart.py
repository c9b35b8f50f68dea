"""The chart and the locust manifests, against a real API server."""

import json
import subprocess

import pytest
import yaml

from ortserve.config.model import ModelConfig, VersionConfig, read_model_config
from tests.deploy.support import CHART, IMAGE, rendered, run, the
from tests.support.server import wait_until
from tests.support.zoo import ROOT

EVERYTHING = {
    "models": {"one": {"source": "a/b", "fallbacks": [{"provider": "cpu"}]}, "2.0": {"source": "c/d"}},
    "modelsVolume": {"persistentVolumeClaim": {"claimName": "models"}},
    "watch": True,
    "grpc": {"enabled": True},
    "allowControl": True,
    "store": {"url": "s3://bucket/models", "existingSecret": "keys"},
    "serviceAccount": {"create": True, "annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/models"}},
    "podLabels": {"azure.workload.identity/use": True},
    "cache": {"existingClaim": "cache"},
    "apiKey": {"existingSecret": "keys"},
    "keysFile": {"existingSecret": "keys"},
    "load": "on-demand",
    "maxModelMemory": "512Mi",
    "idleSeconds": 600,
    "metrics": {"port": 9100},
    "service": {"type": "LoadBalancer"},
    "hubToken": {"existingSecret": "keys"},
    "extraEnv": [{"name": "ORTSERVE_MAX_INPUTS", "value": "9"}],
    "server": {"timeoutMs": 3_000_000},
    "autoscaling": {"mode": "queue", "prometheusUrl": "http://prometheus:9090"},
    "strategy": {"type": "Recreate"},
    "runtimeClassName": "nvidia",
    "supplementalGroups": [109],
    "ingress": {"enabled": True, "host": "*.example.org", "className": "any", "tlsSecret": "tls"},
    "networkPolicy": {"enabled": True, "from": [{"namespaceSelector": {}}]},
    "monitoring": {"enabled": True, "labels": {"release": "stack"}},
}
DEVICES = {
    "cpu": None,
    "amd-gpu": "amd.com/gpu",
    "intel-gpu": "gpu.intel.com/i915",
    "npu": "npu.intel.com/accel",
    "nvidia": "nvidia.com/gpu",
}


def validate(objects):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    run("kubectl", "apply", *flags, "-f", "-", input=yaml.safe_dump_all(objects))


def pods():
    return json.loads(run("kubectl", "get", "pods", "--output", "json"))["items"]


@pytest.mark.parametrize("file", sorted(CHART.glob("values-*.yaml")), ids=lambda file: file.stem)
def test_each_values_file_is_valid_and_can_roll_out_on_its_device(cluster, file):
    objects = rendered(None, "--values", file)
    validate(objects)
    spec, resource = the("Deployment", objects)["spec"], DEVICES[file.stem.removeprefix("values-")]
    limits = spec["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert limits.keys() - {"cpu", "memory"} == {resource} - {None}
    assert spec["strategy"]["rollingUpdate"]["maxSurge" if resource else "maxUnavailable"] == 0


def test_every_option_at_once_is_valid_and_a_lax_pod_is_not(cluster):
    objects = rendered(EVERYTHING, release="a-long-name-" * 4 + "x")
    validate(objects)
    assert {"Ingress", "NetworkPolicy", "ScaledObject", "ServiceMonitor"} <= {each["kind"] for each in objects}
    del the("Deployment", objects)["spec"]["template"]["spec"]["securityContext"]
    with pytest.raises(AssertionError, match="restricted"):
        validate(objects)


@pytest.mark.parametrize(
    "setting",
    [
        "replicas=2",
        "autoscaling.mode=kda",
        "models.a.sorce=b",
        "image.repository=",
        "allowControl=true",
        "store.url=/a",
        "load=lazy",
        "maxModelMemory=lots",
        "metrics.port=8000",
        "models.a.versions.b.trafic=1",
        "models.a.rollout=on,models.a.source=b",
    ],
)
def test_a_mistake_in_the_values_is_refused(setting):
    result = subprocess.run(["helm", "template", CHART, *IMAGE, "--set", setting], capture_output=True, text=True)
    assert result.returncode == 1
    assert setting.partition("=")[0].rpartition(".")[2] in result.stderr


def test_scaling_on_the_queue_is_refused_while_nothing_scrapes_it():
    with pytest.raises(AssertionError, match=r"queue needs monitoring\.enabled"):
        rendered({"autoscaling": EVERYTHING["autoscaling"]})


def test_only_a_service_inside_the_cluster_has_the_metrics_port():
    objects = rendered(EVERYTHING)
    public, metrics = (each for each in objects if each["kind"] == "Service")
    assert [port["targetPort"] for port in public["spec"]["ports"]] == ["http", "grpc"]
    (path,) = the("Ingress", objects)["spec"]["rules"][0]["http"]["paths"]
    assert path["backend"]["service"]["name"] == public["metadata"]["name"]
    assert (metrics["spec"]["type"], metrics["spec"]["ports"][0]["port"]) == ("ClusterIP", 9100)
    monitor = the("ServiceMonitor", objects)["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    assert [wanted <= each["metadata"]["labels"].items() for each in (public, metrics)] == [False, True]
    assert monitor["endpoints"][0]["port"] == metrics["spec"]["ports"][0]["name"]
    assert {"port": "metrics"} in the("NetworkPolicy", objects)["spec"]["ingress"][0]["ports"]


def test_a_keys_file_counts_as_a_key_and_an_edit_of_it_reaches_the_pods(cluster):
    def notes(*flags):
        return run("helm", "install", "n", CHART, *IMAGE, "--dry-run", "--set", "service.type=NodePort", *flags)

    assert ["has no key" in each for each in (notes(), notes("--set", "keysFile.existingSecret=a"))] == [True, False]
    objects = rendered({"allowControl": True, "keysFile": {"existingSecret": "callers"}})
    validate(objects)
    (container,) = the("Deployment", objects)["spec"]["template"]["spec"]["containers"]
    assert {"name": "keys", "mountPath": "/keys", "readOnly": True} in container["volumeMounts"]  # and no subPath


def test_the_values_of_an_older_release_still_give_a_metrics_port():
    older = rendered(dict.fromkeys(("load", "maxModelMemory", "keysFile", "metrics")))  # as with --reuse-values
    (container,) = the("Deployment", older)["spec"]["template"]["spec"]["containers"]
    assert {"name": "metrics", "containerPort": 8002} in container["ports"]


def test_the_schema_knows_every_key_of_model_yaml():
    models = json.loads((CHART / "values.schema.json").read_text())["properties"]["models"]
    assert set(models["additionalProperties"]["propertyNames"]["enum"]) == set(ModelConfig.model_fields)
    version = models["additionalProperties"]["properties"]["versions"]["additionalProperties"]
    assert set(version["propertyNames"]["enum"]) == set(VersionConfig.model_fields)


def test_a_store_replaces_the_images_models_and_gets_its_identity():
    objects = rendered({key: EVERYTHING[key] for key in ("store", "serviceAccount")})
    pod, account = the("Deployment", objects)["spec"]["template"]["spec"], the("ServiceAccount", objects)["metadata"]
    assert (pod["serviceAccountName"], account["annotations"]) == (
        account["name"],
        EVERYTHING["serviceAccount"]["annotations"],
    )
    assert pod["containers"][0]["args"] == ["serve", "s3://bucket/models"]
    assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
    older = rendered(dict.fromkeys(("store", "serviceAccount", "podLabels", "allowControl")))  # as with --reuse-values
    assert "serviceAccountName" not in the("Deployment", older)["spec"]["template"]["spec"]


def test_the_traffic_that_is_left_does_not_go_to_the_first_name_in_the_alphabet(tmp_path):
    def traffic(**versions):
        objects = rendered({"models": {"m": {"source": "a/b", "versions": versions}}})
        (tmp_path / "model.yaml").write_text(the("ConfigMap", objects)["data"]["m"])
        return read_model_config(tmp_path / "model.yaml").traffic

    assert traffic(v1={}, canary={"traffic": 0.1}, a={"shadow": 1}) == {"v1": 0.9, "canary": 0.1}
    assert traffic(v1={}, canary={"traffic": 0}) == {"v1": 1}
    assert traffic(v1={"traffic": "70%"}, canary={"traffic": 0.3}) == {"v1": 0.7, "canary": 0.3}
    with pytest.raises(AssertionError, match="Helm forgets their order"):
        traffic(v1={}, a={})


def test_install_upgrade_rollback_and_uninstall(cluster):
    def served_config():
        return yaml.safe_load(run("kubectl", "get", "configmap", "ortserve", "--output", "jsonpath={.data.m}"))

    def checksums():
        return {pod["metadata"]["annotations"]["checksum/models"] for pod in pods()}

    assert "helm --namespace t test ortserve" in run(
        "helm", "install", "ortserve", CHART, *IMAGE, "--set", "models.m.source=a/b"
    )
    (first,) = wait_until(checksums)
    assert pods()[0]["spec"]["enableServiceLinks"] is False
    run("helm", "upgrade", "ortserve", CHART, "--reuse-values", "--set", "models.m.source=c/d")
    wait_until(lambda: len(checksums()) == 2)  # the old pod stays, since the new one is never ready
    assert served_config() == {"source": "c/d"}
    run("helm", "rollback", "ortserve", "1")
    assert served_config() == {"source": "a/b"}
    assert first in run("kubectl", "get", "deployment", "ortserve", "--output", "jsonpath={.spec.template.metadata}")
    run("helm", "uninstall", "ortserve")
    wait_until(lambda: not pods())


def test_the_locust_manifests_are_valid(cluster):
    validate(list(yaml.safe_load_all(run("kubectl", "kustomize", ROOT / "loadtests"))))


def test_the_compose_file_is_valid_and_its_mounts_exist():
    config = json.loads(run("docker-compose", "--file", ROOT / "docker/compose.yaml", "config", "--format", "json"))
    mounts = [volume for service in config["services"].values() for volume in service["volumes"]]
    files = [ROOT / volume["source"] for volume in mounts if volume["type"] == "bind"]
    assert [file.is_file() for file in files] == [True] * 4
    port = config["services"]["ortserve"]["environment"]["ORTSERVE_METRICS_PORT"]
    assert f"ortserve:{port}" in (ROOT / "docker/monitoring/prometheus.yml").read_text()
    run("promtool", "check", "config", "--syntax-only", ROOT / "docker/monitoring/prometheus.yml")
