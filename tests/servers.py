"""Real servers on loopback, for tests to start and stop."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from tenacity import Retrying, stop_after_delay, wait_fixed


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def s3_client(endpoint):
    config = Config(
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"total_max_attempts": 1},
        read_timeout=20,
    )
    return boto3.client("s3", endpoint_url=endpoint, config=config)


@contextmanager
def s3_server(folder):
    """Yield the endpoint URL of SeaweedFS if `weed` is on PATH, and otherwise of moto's server.

    It takes the credentials that are in the environment, and has one empty bucket, `models`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    port, *others = free_ports(8)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if shutil.which("weed"):
        command = _seaweed(folder, port, others)
    with (folder / "server.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    endpoint = f"http://127.0.0.1:{port}"
    try:
        client = s3_client(endpoint)
        patiently = Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.3), reraise=True)
        patiently(client.create_bucket, Bucket="models")
        # SeaweedFS answers before its volume server has joined.
        patiently(client.put_object, Bucket="models", Key="ready", Body=b"ready")
        client.delete_object(Bucket="models", Key="ready")
        yield endpoint
    finally:
        process.kill()
        process.wait()


def _seaweed(folder, port, others):
    keys = {
        "accessKey": os.environ["AWS_ACCESS_KEY_ID"],
        "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    return [
        "weed",
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=256",
        "-master.electionTimeout=1s",
        "-volume.max=100",
        "-volume.minFreeSpace=0",
        "-s3",
        f"-s3.config={folder / 's3.json'}",
        f"-s3.port={port}",
        "-s3.port.iceberg=0",
        *(f"-{name}={n}" for name, n in zip([*ports, "s3.port.grpc"], others, strict=True)),
    ]
