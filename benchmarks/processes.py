"""Running a command, with its time and the peak memory of all its processes."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

# Reading the sizes of a dozen processes takes a tenth of a second from what is being timed.
SAMPLE_EVERY_S = 3


class Measured(NamedTuple):
    result: dict[str, Any]
    """The JSON object on the last line that it printed."""
    seconds: float
    tree_mb: float
    """Sampled proportional set size of the process and its descendants."""
    own_mb: float
    """Peak resident size of the process itself."""
    read_mb: float
    """What they all read, from a disk or from the page cache, up to their last samples."""


def measure(*command: object) -> Measured:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        began, tree, own = time.perf_counter(), 0, 0
        process = psutil.Popen(list(map(str, command)), stdout=out, stderr=errors)
        sampled, read = began, {}
        while process.poll() is None:
            time.sleep(0.05)
            with suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
                read[process.pid] = process.io_counters().read_chars
                if time.perf_counter() - sampled > SAMPLE_EVERY_S:
                    sampled, family = time.perf_counter(), [process, *process.children(True)]
                    tree = max(tree, sum(each.memory_full_info().pss for each in family))
                    read |= {each.pid: each.io_counters().read_chars for each in family}
        seconds = time.perf_counter() - began
        out.seek(0)
        errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{command} failed:\n{errors.read()[-2000:]}")
        result = json.loads(out.readlines()[-1])
        return Measured(result, seconds, tree / 1e6, own / 1e6, sum(read.values()) / 1e6)


def eigenslide(*arguments: object) -> Measured:
    return measure(sys.executable, "-m", "eigenslide", *arguments, "--json")
