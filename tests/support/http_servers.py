"""The app in this process, and servers in processes of their own, on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pyarrow as pa
from command_line import COMMAND
from fastapi.testclient import TestClient
from servers import free_port, wait_until

import eigenslide

ARROW = {"Content-Type": "application/vnd.apache.arrow.stream"}
WITH_SCRIPTS = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def local_client(model, **settings):
    app = eigenslide.create_app(model, **settings)
    return TestClient(app, "http://127.0.0.1", client=("127.0.0.1", 50_000))


def arrow_stream(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def finished(client, accepted):
    assert accepted.status_code == 202, accepted.text

    def result():
        job = client.get(accepted.headers["Location"]).json()
        return job["state"] in ("done", "failed") and job

    return wait_until(result)


def serving(model, *flags, **options):
    return listening([*COMMAND, "serve", model, *flags], "/healthz", **options)


def mlflow_serving(folder):
    command = [sys.executable, "-m", "mlflow", "models", "serve", "--model-uri", folder]
    return listening([*command, "--env-manager", "local", "--host", "127.0.0.1"], "/ping")


@contextmanager
def listening(command, health_path, *, env=None, log=None):
    """A client of the server. Its `process` is the server's."""
    port = free_port()
    process = subprocess.Popen(
        [*map(str, command), "--port", str(port)],
        env=os.environ | WITH_SCRIPTS | (env or {}),
        stdout=log,
        stderr=log,
        start_new_session=True,
    )

    def answers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get(health_path).is_success

    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False
        ) as client:
            client.process = process
            wait_until(answers, every_s=0.2)
            yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
