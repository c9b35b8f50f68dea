"""A real S3 server on loopback: SeaweedFS."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.storage.downloads import Downloads
from tests.support.server import wait_until

_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def nobody():
    return f"http://127.0.0.1:{free_ports(1)[0]}"


def fetched(url, cache):
    """Every file of the copy, as a new process would see it."""
    (target,) = Downloads(Settings(cache_dir=cache)).fetch_selection(Selection([url])).targets
    return {x.relative_to(target).as_posix(): x.read_bytes() for x in Path(target).rglob("*") if x.is_file()}


@contextmanager
def s3_server(folder):
    """Gives the variables that name it, and a client for its bucket `models`. Its first writes take 20 seconds."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed; .ci/run shows how to get it")
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "a-secret"}
    command = [
        "weed",
        "server",
        "-s3",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    command += [
        "-master.volumeSizeLimitMB=64",
        "-volume.max=100",
        "-s3.port.iceberg=0",
        *(f"-{x}={n}" for x, n in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=os.environ | keys, stdout=log, stderr=log, cwd=folder)
    try:
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        bucket = S3Store("models", endpoint=endpoint, config={key.lower(): x for key, x in keys.items()}, **options)

        def is_up():
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(BaseError, OSError):
                return bucket.put("first", b"creates the bucket")

        wait_until(is_up)
        yield keys | {"AWS_ENDPOINT_URL": endpoint}, bucket
    finally:
        process.kill()
        process.wait()
