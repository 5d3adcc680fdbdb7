import json
import os
import subprocess
import sys

import pytest

ON_LOGICAL_GPUS = """
import json, os, time
from eigenslide.pipelines.runtime.cluster import connected, nodes
from eigenslide.pipelines.embedding.job import stream_results
from eigenslide.pipelines.embedding.planner import place
from eigenslide.pipelines.settings import SlideSettings

class OneHugeSlide:
    def plan(self, group):
        return range(60)

class Witness:
    def embed(self, batch):
        time.sleep(0.3)
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

with connected():
    placement = place(nodes(), SlideSettings(gpus_per_actor=0.5))
    stream = stream_results(["slide"], OneHugeSlide(), Witness, placement, when_idle=lambda: None)
    print(json.dumps(list(stream)))
"""


@pytest.mark.slow
def test_the_chunks_of_one_slide_reach_every_actor_on_a_shared_gpu(tmp_path):
    env = os.environ | {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 2, "GPU": 1})}
    printed = subprocess.check_output(
        [sys.executable, "-c", ON_LOGICAL_GPUS], env=env, cwd=tmp_path
    )
    witnesses = json.loads(printed.splitlines()[-1])
    assert len(witnesses) == 60
    assert len({pid for pid, _ in witnesses}) == 2
    assert {gpu for _, gpu in witnesses} == {"0"}
