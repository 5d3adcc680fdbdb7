"""Running the command: in this process, or in one of its own where that shows more."""

import json
import logging
import os
import subprocess
import sys
import warnings
from contextlib import chdir
from functools import cache

from typer.testing import CliRunner

from eigenslide.cli.main import build_app

COMMAND = [sys.executable, "-m", "eigenslide"]
_app = cache(build_app)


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


def invoke(*arguments, cwd, status=0):
    """The command takes over our logger, which later tests need as it was."""
    logger = logging.getLogger("eigenslide")
    before = logger.handlers, logger.propagate, logger.level
    try:
        with chdir(cwd), warnings.catch_warnings():
            result = CliRunner().invoke(_app(), list(map(str, arguments)), catch_exceptions=False)
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)
    assert result.exit_code == status, result.output
    return result
