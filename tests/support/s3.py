"""A real S3 server on loopback: SeaweedFS, from conda-forge."""

import contextlib
import json
import shutil
import subprocess

from processes import free_port, missing, wait_until

SECRET = "xyzzy-secret"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")


@contextlib.contextmanager
def server(folder):
    """Yields its process, and the environment variables that lead to it."""
    if not shutil.which("weed"):
        missing("SeaweedFS (`micromamba install -c conda-forge seaweedfs`)")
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
