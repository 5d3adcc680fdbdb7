"""Servers on loopback, and a client light enough not to be what is measured."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa

JSON, ARROW = "application/json", "application/vnd.apache.arrow.stream"


class Client:
    def __init__(self, port: int) -> None:
        self._connection = HTTPConnection("127.0.0.1", port, timeout=300)
        self._used = 0.0

    def ask(self, path: str, body: bytes | dict[str, Any] | None = None, kind: str = JSON) -> Any:
        """The answer, which must be a success."""
        if time.monotonic() - self._used > 2:
            self._connection.close()
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        self._connection.request("POST" if body else "GET", path, content, {"Content-Type": kind})
        response = self._connection.getresponse()
        answer, self._used = response.read(), time.monotonic()
        if response.status >= 300:
            raise RuntimeError(f"{path} gave {response.status}: {answer[:300]!r}")
        return json.loads(answer) if answer.startswith(b"{") else answer

    def seconds(self, *request: Any) -> float:
        began = time.perf_counter()
        self.ask(*request)
        return time.perf_counter() - began


@contextmanager
def server(*words: object, health: str = "/healthz") -> Iterator[tuple[int, psutil.Process]]:
    """Run `python -m WORDS --port N`, and give the port and the process once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [sys.executable, "-m", *map(str, words), "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(command, env=os.environ | path, **quiet)
    try:
        while process.poll() is None:
            with suppress(OSError):
                Client(port).ask(health)
                break
            time.sleep(0.1)
        yield port, process
    finally:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                each.kill()


def arrow_stream(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
