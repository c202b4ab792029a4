"""A real S3 server on loopback: SeaweedFS, from conda-forge."""

import contextlib
import json
import re
import shutil
import subprocess
import time
from typing import NamedTuple

from processes import free_port, missing, wait_until
from proxy import Proxy

SECRET = "xyzzy-secret"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")


class Request(NamedTuple):
    time: float
    method: str
    target: str


class Counter(Proxy):
    """Lists the HTTP requests that pass through it to the server."""

    def __init__(self, environment):
        super().__init__(int(environment["AWS_ENDPOINT_URL"].rpartition(":")[2]))
        self.requests = []

    async def _take(self, source, under_way):
        while data := await source.read(1 << 16):
            if line := re.match(rb"([A-Z]+) (\S+) HTTP/1.1\r\n", data):
                self.requests.append(Request(time.monotonic(), line[1].decode(), line[2].decode()))
            under_way.put_nowait((0, data))
        under_way.put_nowait(None)


@contextlib.contextmanager
def server(folder):
    """Yields its process, and the environment variables that lead to it."""
    if not shutil.which("weed"):
        missing("SeaweedFS (`make tools`)")
    keys = [{"accessKey": "tester", "secretKey": SECRET}]
    identity = {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {name + kind: free_port() for name in _PORTS for kind in ("", ".grpc")}
    options = ["-s3", "-s3.config=s3.json", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    options += ["-master.telemetry=false", "-s3.port.iceberg=0"]
    options += ["-master.volumeSizeLimitMB=64", "-volume.max=50", *(f"-{n}={port}" for n, port in ports.items())]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(["weed", "server", *options], cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(lambda: _makes_a_bucket(ports["s3.port"]), 90)
        yield process, environment
    finally:
        process.kill()
        process.wait()


def _makes_a_bucket(port):
    from pyarrow import fs

    options = {"region": "us-east-1", "endpoint_override": f"http://127.0.0.1:{port}", "allow_bucket_creation": True}
    with contextlib.suppress(OSError):
        (system := fs.S3FileSystem(access_key="tester", secret_key=SECRET, **options)).create_dir("runs")
        for _ in range(2):  # A new server takes one object at once, and holds the next while it adds volumes.
            with system.open_output_stream("runs/ready") as output:
                output.write(b"ready")
        return True
    return False
