import json
import os
import secrets
import subprocess
from contextlib import ExitStack
from unittest import mock

import pytest
import trustme

from tests.deploy.support import background, free_port, run
from tests.support.server import wait_until

CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


def succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A control plane with no nodes, whose namespace `t` enforces `restricted`. kubectl and helm can see no other."""
    folder, token, authority = (
        tmp_path_factory.mktemp("cluster"),
        secrets.token_hex(16),
        trustme.CA(key_type=trustme.KeyType.RSA),
    )
    certificate = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(folder / "ca.crt")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters")
    clients, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "t", "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"}}
        ],
        "users": [{"name": "t", "user": {"token": token}}],
        "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t", "namespace": "t"}}],
        "current-context": "t",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    (folder / "kubeconfig").chmod(0o600)
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
    api = f"""kube-apiserver --etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv --authorization-mode=RBAC
        --service-account-issuer=https://127.0.0.1:{port} --service-account-key-file=tls.key
        --service-account-signing-key-file=tls.key"""
    controllers = """kube-controller-manager --kubeconfig=kubeconfig --bind-address=127.0.0.1 --secure-port=0
        --leader-elect=false --controllers=deployment,replicaset,serviceaccount,namespace,garbagecollector"""
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.dict(os.environ, KUBECONFIG=str(folder / "kubeconfig"), KUBECACHEDIR=str(folder))
        )
        stack.enter_context(background(folder, *etcd.split()))
        stack.enter_context(background(folder, *api.split()))
        wait_until(lambda: succeeds("kubectl", "get", "--raw", "/readyz"), 120)
        run("kubectl", "create", "namespace", "t")
        run(
            "kubectl",
            "label",
            "namespace",
            "t",
            *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")),
        )
        for kind, api_version in CUSTOM_KINDS.items():
            run("kubectl", "apply", "-f", "-", input=json.dumps(stand_in_definition(kind, *api_version.split("/"))))
        run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        stack.enter_context(background(folder, *controllers.split()))
        wait_until(lambda: succeeds("kubectl", "get", "serviceaccount", "default"), 120)
        yield


def stand_in_definition(kind, group, version):
    """Lets such objects install. It checks their metadata only."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
