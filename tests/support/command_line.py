"""Running the installed command in a process of its own."""

import json
import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "eigenslide"]


def run_command(*arguments, cwd, env=None, prefix=()):
    return subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def run_json(*arguments, cwd, status=0, **options):
    finished = run_command(*arguments, "--json", cwd=cwd, **options)
    assert finished.returncode == status, finished.stderr
    return json.loads(finished.stdout)
