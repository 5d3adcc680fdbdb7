import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from eigenslide.pipelines.encoders.weights import made_once, remembered

DIES_HALFWAY = """
import os
from eigenslide.pipelines.encoders.cache import made_once
made_once("test", "killed", lambda folder: ((folder / "half").touch(), os._exit(9)))
"""


def test_callers_at_once_make_it_once():
    calls = []

    def compute():
        calls.append(1)
        time.sleep(0.1)
        return "made"

    with ThreadPoolExecutor(4) as pool:
        answers = set(pool.map(lambda _: remembered("test", "shared", compute), range(4)))
    assert (answers, calls) == ({"made"}, [1])


def test_a_killed_maker_leaves_nothing_that_is_used():
    assert subprocess.run([sys.executable, "-c", DIES_HALFWAY]).returncode == 9
    folder = made_once("test", "killed", lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.iterdir()] == ["whole"]
