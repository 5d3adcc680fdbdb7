import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eigenslide.pipelines.embedding.planner import Planner, max_batch_tiles, pack, place
from eigenslide.pipelines.embedding.work import FileRun, SlideChunk
from eigenslide.pipelines.runtime.cluster import Node
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.store import SlideRecord


@pytest.mark.parametrize("job_slides", [1, 100, 5_000, 100_000])
def test_batches_are_enough_to_share_out_and_too_few_to_swell_the_manifest(job_slides):
    tiles, group = 10_000, min(job_slides, 64)
    planner = Planner(None, 1024, max_batch_tiles(1024), job_slides, [], None)
    record = SlideRecord(slide_id="s", patient_id="p", tiles=tiles)
    slide = SlideChunk(record, FileRun(range(tiles), np.zeros((tiles, 2), np.int32), None))
    batches = len(pack([slide] * group, planner.batch_tiles([tiles] * group))) * job_slides / group
    assert min(10 * job_slides, 15_000) <= batches <= 40_000


def chunk(name, files):
    record = SlideRecord(slide_id=name, patient_id=name, tiles=len(files))
    return SlideChunk(record, FileRun(files, np.zeros((len(files), 2), np.int32), None))


@given(st.lists(st.integers(1, 700), max_size=30), st.integers(1, 300))
def test_packing_keeps_every_tile_once_in_bounded_batches(sizes, batch_tiles):
    slides = [chunk(f"s{n}", [f"{n}/{t}" for t in range(size)]) for n, size in enumerate(sizes)]
    batches = pack(slides, batch_tiles)
    packed = [file for batch in batches for each in batch.chunks for file in each.run.files]
    assert sorted(packed) == sorted(file for slide in slides for file in slide.run.files)
    assert all(0 < batch.tiles < 2 * batch_tiles for batch in batches)
    assert all(len(batch.chunks) == 1 for batch in batches if not batch.chunks[0].is_whole)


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
