import json
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eigenslide.pipelines.embedding.planner import pack, place
from eigenslide.pipelines.embedding.work import FileRun, Piece
from eigenslide.pipelines.embedding.worker import Clock, Streamer
from eigenslide.pipelines.runtime.cluster import Node
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.store import SlideRecord


def piece(name, files):
    record = SlideRecord(slide_id=name, patient_id=name, tiles=len(files))
    return Piece(record, FileRun(files, np.zeros((len(files), 2), np.int32), None))


@given(st.lists(st.integers(1, 700), max_size=30), st.integers(1, 300))
def test_packing_keeps_every_tile_once_in_bounded_units(sizes, unit_tiles):
    slides = [piece(f"s{n}", [f"{n}/{t}" for t in range(size)]) for n, size in enumerate(sizes)]
    units = pack(slides, unit_tiles)
    packed = [file for unit in units for each in unit.pieces for file in each.run.files]
    assert sorted(packed) == sorted(file for slide in slides for file in slide.run.files)
    assert all(0 < unit.tiles < 2 * unit_tiles for unit in units)
    assert all(len(unit.pieces) == 1 for unit in units if not unit.pieces[0].is_whole)


def test_small_slides_fill_the_encoders_batches(tmp_path):
    class FirstPixel:
        batch_size, lanes, sizes = 32, 2, []

        def encode(self, pixels):
            self.sizes.append(len(pixels))
            return pixels[:, 0, 0, :1].astype(np.float32)

    for shade in range(160):
        cv2.imwrite(str(tmp_path / f"{shade}.png"), np.full((16, 16, 3), shade, np.uint8))
    runs = [
        piece("s", [str(tmp_path / f"{5 * s + t}.png") for t in range(5)]).run for s in range(32)
    ]
    results = Streamer([(FirstPixel(), 16, 1)], threads=2).encode(runs, Clock())
    assert FirstPixel.sizes == [32] * 5
    assert np.concatenate([r.vectors[0] for r in results]).ravel().tolist() == list(range(160))


@pytest.mark.parametrize(
    ("nodes", "settings", "expected"),
    [
        ([(1, 0)], {}, ("cpu", 1, 0, 1)),
        ([(0, 0), (20, 0), (20, 0)], {}, ("cpu", 6, 0, 6)),
        ([(8, 0), (32, 4)], {}, ("cuda", 8, 1, 4)),
        ([(32, 4)], {"gpus_per_actor": 0.5}, ("cuda", 4, 0.5, 8)),
        ([(2, 4)], {}, ("cuda", 1, 1, 2)),
        ([(16, 2)], {"device": "cpu", "actors": 1}, ("cpu", 8, 0, 1)),
    ],
)
def test_actors_fit_their_nodes(nodes, settings, expected):
    placed = place([Node(str(n), *has) for n, has in enumerate(nodes)], SlideSettings(**settings))
    assert (placed.device, placed.cpus, placed.gpus, placed.fitting) == expected


ON_LOGICAL_GPUS = """
import json, os, time
from eigenslide.pipelines.cluster import connected, nodes
from eigenslide.pipelines.embedding.receipts import stream_receipts
from eigenslide.pipelines.embedding.placement import place
from eigenslide.pipelines.settings import SlideSettings

class OneHugeSlide:
    def plan(self, group):
        return range(60)

class Witness:
    def embed(self, unit):
        time.sleep(0.3)
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

with connected():
    placement = place(nodes(), SlideSettings(gpus_per_actor=0.5))
    stream = stream_receipts(["slide"], OneHugeSlide(), Witness, placement, when_idle=lambda: None)
    print(json.dumps(list(stream)))
"""


def test_the_pieces_of_one_slide_reach_every_actor_on_a_shared_gpu(tmp_path):
    env = os.environ | {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 2, "GPU": 1})}
    printed = subprocess.check_output(
        [sys.executable, "-c", ON_LOGICAL_GPUS], env=env, cwd=tmp_path
    )
    witnesses = json.loads(printed.splitlines()[-1])
    assert len(witnesses) == 60
    assert len({pid for pid, _ in witnesses}) == 2
    assert {gpu for _, gpu in witnesses} == {"0"}
