import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise, repeat

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from slide_files import EVERY_TILE, GLASS, tissue, write_encoded, write_tiff

from eigenslide.pipelines.slides import open_slide, plan_tiles, read_tiles
from eigenslide.pipelines.slides.grid import reading_order
from eigenslide.pipelines.slides.remote import RangeFile, coalesce
from eigenslide.store.recipe import Tiling

TILING = Tiling(tile_px=24, tissue="all", stain="macenko")


def pixels_of(slide, plan, size=24, also=()):
    return [t for b in read_tiles(slide, plan, sizes=[size, *also]) for t in b.pixels[size]]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiles") / "a.svs"
    return write_tiff(path, tissue(800, 900), mpp=0.2527, compression="jpeg")


@pytest.fixture(scope="module", params=["auto", "openslide"])
def whole(path, request):
    with open_slide(path, reader=request.param) as slide:
        plan = plan_tiles(slide, TILING)
        yield slide, plan, pixels_of(slide, plan)


@settings(max_examples=8)
@given(cuts=st.lists(st.integers(0, 288), max_size=6))
def test_pixels_dont_depend_on_the_cuts_or_on_threads(whole, cuts):
    slide, plan, expected = whole
    parts = [plan.part(*ends) for ends in pairwise([0, *sorted(cuts), len(plan)])]
    with ThreadPoolExecutor(3) as pool:
        read = pool.map(lambda part: pixels_of(slide, pickle.loads(pickle.dumps(part))), parts)
    assert np.array_equal(list(chain(*read)), expected)


def test_pixels_dont_depend_on_the_other_sizes(whole):
    slide, plan, expected = whole
    assert np.array_equal(pixels_of(slide, plan, also=[8, 96]), expected)


def test_indices_run_on_across_batches(whole):
    slide, plan, _ = whole
    batches = list(read_tiles(slide, plan, sizes=[24]))
    assert len(batches) > 1
    assert np.concatenate([batch.index for batch in batches]).tolist() == list(range(len(plan)))


def test_a_part_is_small(whole):
    assert len(pickle.dumps(whole[1].part(0, 32))) < 1500


@pytest.mark.parametrize("part_tiles", [1, 2])
def test_each_stored_tile_is_decoded_once_for_all_sizes_and_parts(path, monkeypatch, part_tiles):
    with open_slide(path) as slide:
        plan = plan_tiles(slide, EVERY_TILE)
        shapes, decode = [], simplejpeg.decode_jpeg

        def spy(*args, **options):
            shapes.append((pixels := decode(*args, **options)).shape)
            return pixels

        monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)
        for start in range(0, len(plan), part_tiles):
            list(read_tiles(slide, plan.part(start, start + part_tiles), sizes=[224, 256]))
    assert shapes == [(64, 64, 3)] * 4 * 7


def test_memory_is_bounded_without_a_pyramid(tmp_path):
    glass, stained = (
        simplejpeg.encode_jpeg(tile, colorsubsampling="420")
        for tile in (np.full((512, 512, 3), GLASS, np.uint8), tissue(512, 512))
    )
    pieces = chain(repeat(stained, 40), repeat(glass, 1560))
    shape = (20_480, 20_480, 3)
    path = write_encoded(tmp_path / "a.svs", pieces, shape, compression=7, tile_px=512)
    tracemalloc.start()
    with open_slide(path) as slide:
        plan = plan_tiles(slide, Tiling())
        read = sum(len(batch.index) for batch in read_tiles(slide, plan, sizes=[224]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert read >= 2 * 91
    assert peak < np.prod(shape) / 15


@given(start=st.integers(0, 9000), count=st.integers(32, 256))
def test_any_run_of_a_plan_is_compact(start, count):
    rows, columns = (a[start : start + count] for a in reading_order(np.ones((100, 100), bool)))
    assert (np.ptp(rows) + 1) * (np.ptp(columns) + 1) <= 2.5 * count


@given(spans=st.lists(st.tuples(st.integers(0, 60_000), st.integers(1, 3000)), max_size=30))
def test_coalesced_spans_hold_the_right_bytes(path, spans):
    with RangeFile(path) as file:
        content = file.read_at(0, 63_000)
        assert list(file.read_spans(spans)) == [content[at : at + n] for at, n in spans]


def test_neighbouring_spans_share_a_request():
    spans = [(0, 10), (12, 10), (500, 10)]
    assert list(coalesce(spans, gap_bytes=4)) == [spans[:2], spans[2:]]
