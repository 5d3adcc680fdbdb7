"""A three-node Ray cluster, an S3 server and an MLflow server, all on loopback.

Run as a program, this file is the cluster. It prints its address, and for each line that it reads
it kills a worker node or replaces the one killed.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

_NAMESPACE = ["unshare", "--map-root-user", "--mount"]


def can_mount():
    command = [*_NAMESPACE, "mount", "-t", "tmpfs", "none", "/dev/shm"]
    return shutil.which("unshare") and subprocess.run(command, check=False).returncode == 0


def in_namespace(script, *arguments):
    """The words that run a shell script with mounts of its own."""
    return [*_NAMESPACE, "sh", "-c", script, *map(str, arguments)]


def wait_until(condition, *, every_s=0.05, patience_s=300):
    deadline = time.monotonic() + patience_s
    while not (met := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(every_s)
    return met


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def process_file(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def is_running(pid):
    return process_file(pid, "stat").rpartition(") ")[2][:1] not in ("", "Z")


def descendants(pid):
    parents = {
        int(entry.name): int(stat.rpartition(") ")[2].split()[1])
        for entry in Path("/proc").glob("[0-9]*")
        if (stat := process_file(entry.name, "stat"))
    }
    found = [pid]
    for parent in found:
        found.extend(child for child in parents if parents[child] == parent)
    return found[1:]


class RayCluster:
    """A head without CPUs and two workers of one each. Given namespaces, none can see `hidden`."""

    def __init__(self, home, hidden, env):
        # Without this file, Ray's head asks the cloud's metadata address who hosts it.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        own = {
            "HOME": str(home),
            "EIGENSLIDE_CACHE": str(home / "cache"),
            "RAY_health_check_period_ms": "500",
        }
        hide = in_namespace('mount -t tmpfs none "$0" && exec "$@"', hidden) if can_mount() else []
        self._process = subprocess.Popen(
            [*hide, sys.executable, __file__],
            env=os.environ | env | self.env | own,
            cwd=home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.env["RAY_ADDRESS"] = self._process.stdout.readline().strip()
        assert self.env["RAY_ADDRESS"].startswith("127.0.0.1:")

    def encoder_actors(self):
        processes = descendants(self._process.pid)
        return [pid for pid in processes if "MapWorker" in process_file(pid, "cmdline")]

    def tell(self, order):
        print(order, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline()

    def close(self):
        self._process.communicate()


class S3Server:
    """moto, which keeps its objects while it is stopped. `env` reaches it through a profile."""

    def __init__(self, folder):
        import boto3

        self._port = free_port()
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self._port}",
            "region_name": "eu-north-1",
            "aws_access_key_id": "test",
            "aws_secret_access_key": "test",
        }
        (folder / "config").write_text(
            f"[profile lab]\nregion = eu-north-1\nendpoint_url = {self.options['endpoint_url']}\n"
        )
        (folder / "keys").write_text(
            "[lab]\naws_access_key_id = test\naws_secret_access_key = test\n"
        )
        self.env = {
            "AWS_PROFILE": "lab",
            "AWS_CONFIG_FILE": str(folder / "config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "keys"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.start()
        self.bucket = f"lab-{self._port}"
        self.uri = f"s3://{self.bucket}"
        self.client = boto3.Session().client("s3", **self.options)
        self.client.create_bucket(
            Bucket=self.bucket, CreateBucketConfiguration={"LocationConstraint": "eu-north-1"}
        )

    def start(self):
        from moto.server import ThreadedMotoServer

        self._server = ThreadedMotoServer("127.0.0.1", self._port, verbose=False)
        self._server.start()

    def stop(self):
        self._server.stop()

    def upload(self, folder):
        for file in folder.iterdir():
            self.client.upload_file(str(file), self.bucket, f"{folder.name}/{file.name}")
        return f"{self.uri}/{folder.name}"

    def keys(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix)
        return [entry["Key"] for entry in listed.get("Contents", [])]


@contextmanager
def mlflow_server(folder, *, artifacts, env):
    """The URI of a tracking server whose clients write artifacts to `artifacts` themselves."""
    port = free_port()
    quiet = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    options = [
        *("--host", "127.0.0.1", "--port", str(port), "--workers", "1"),
        *("--backend-store-uri", f"sqlite:///{folder}/server.db"),
        *("--default-artifact-root", artifacts, "--no-serve-artifacts"),
    ]
    command = [sys.executable, "-m", "mlflow", "server", *options]
    server = subprocess.Popen(
        command, env=os.environ | env | quiet, cwd=folder, start_new_session=True
    )

    def listens():
        assert server.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _be_the_cluster():
    from ray.cluster_utils import Cluster

    local = {"node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **local})
    workers = [cluster.add_node(**local), cluster.add_node(**local)]
    print(cluster.address, flush=True)
    for order in sys.stdin:
        if order.strip() == "kill a node":
            cluster.remove_node(workers.pop(), allow_graceful=False)
        else:
            workers.append(cluster.add_node(**local))
        print("done", flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    _be_the_cluster()
