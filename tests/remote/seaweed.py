"""A real S3 server: SeaweedFS, on loopback only."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

KEY, SECRET, BUCKET = "test-key", "test-secret", "test-bucket"
_START_SECONDS = 120


class Seaweed(NamedTuple):
    endpoint: str
    bucket: str
    storage_options: dict  # in s3fs's spelling
    metrics_url: str


def _free_ports(count):
    """Below the ports that the system hands to clients, with the one 10,000 higher free too, for gRPC."""
    for _ in range(100):
        first = random.SystemRandom().randrange(12_000, 22_000)
        with ExitStack() as sockets:
            try:
                for port in range(first, first + count):
                    for each in (port, port + 10_000):
                        sockets.enter_context(socket.socket()).bind(("127.0.0.1", each))
            except OSError:
                continue
        return range(first, first + count)
    raise RuntimeError("no free ports")


def _wait_until_writable(server, process, log):
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    login = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    config = Config(retries={"max_attempts": 0}, read_timeout=10)
    client = Session().create_client("s3", endpoint_url=server.endpoint, config=config, **login)
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets().get("Buckets"):
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@contextmanager
def run_seaweed(folder):
    if not shutil.which("weed"):
        raise FileNotFoundError("SeaweedFS's `weed` is not on PATH; `make test-remote` installs it")
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    master, volume, filer, s3, metrics = _free_ports(5)
    command = [
        *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *(f"-master.port={master}", "-master.volumeSizeLimitMB=1024", "-master.electionTimeout=1s"),
        *(f"-volume.port={volume}", "-volume.max=100", "-volume.preStopSeconds=0", f"-filer.port={filer}"),
        *("-s3", "-s3.ip.bind=127.0.0.1", f"-s3.port={s3}", "-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}"),
        *(
            "-filer.localSocket=filer.sock",
            "-s3.localSocket=s3.sock",
            f"-metricsPort={metrics}",
            "-metricsIp=127.0.0.1",
        ),
    ]
    endpoint = f"http://127.0.0.1:{s3}"
    options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}
    server, log = Seaweed(endpoint, BUCKET, options, f"http://127.0.0.1:{metrics}/metrics"), folder / "log.txt"
    with log.open("wb") as output:
        environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        _wait_until_writable(server, process, log)
        yield server
    finally:
        process.kill()
        process.wait()
