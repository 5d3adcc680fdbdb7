import os
from pathlib import Path

import pytest
from slide_files import (
    EVERY_TILE,
    corners,
    corrupt_tile,
    drop_tiles,
    plan_of,
    scene,
    tiles_of,
    worst_difference,
    write_encoded,
    write_tiff,
)

from eigenslide.core.errors import SlideError
from eigenslide.pipelines.slides import open_slide, plan_tiles, read_tiles
from eigenslide.store.recipe import Tiling


@pytest.fixture
def path(tmp_path):
    return write_tiff(tmp_path / "a.svs", scene(), factors=(4,), compression="jpeg")


@pytest.mark.parametrize("reader", ["auto", "openslide"])
def test_a_corrupt_stored_tile_loses_only_the_tiles_that_touch_it(path, reader):
    before = tiles_of(path, Tiling(), reader=reader)
    left, top, side, _ = corrupt_tile(path, 672, 672)
    untouched = {
        (x, y): tile
        for (x, y), tile in before.items()
        if not (left - 224 < x < left + side and top - 224 < y < top + side)
    }
    assert len(before) - len(untouched) == 4
    assert corners(plan_of(path, reader=reader)) == before.keys()
    assert worst_difference(tiles_of(path, Tiling(), reader=reader), untouched) == 0


@pytest.mark.parametrize("reader", ["auto", "openslide"])
def test_a_corrupt_reduced_level_loses_nothing(path, reader):
    before = corners(plan_of(path, reader=reader))
    corrupt_tile(path, 200, 200, page=1)
    assert corners(plan_of(path, reader=reader)) == before


def test_a_tile_absent_from_a_reduced_level_alone_is_not_taken_for_glass(path):
    before = corners(plan_of(path))
    drop_tiles(path, [6], page=1)
    assert corners(plan_of(path)) == before


def test_what_a_truncated_file_lost_stays_in_the_plan(path):
    before = corners(plan_of(path))
    os.truncate(path, Path(path).stat().st_size // 2)
    read = tiles_of(path, Tiling())
    assert corners(plan_of(path)) >= before
    assert 0 < len(read) < 0.7 * len(before)
    assert read.keys() <= before


def test_a_slide_that_is_mostly_corrupt_fails(tmp_path):
    path = write_encoded(tmp_path / "a.svs", [b"junk"] * 10_000, (12_800, 12_800, 3), compression=7)
    with pytest.raises(SlideError, match="truncated or corrupt"):
        plan_of(path)


def test_a_file_that_shrinks_while_open_is_not_taken_for_corruption(path):
    with open_slide(path) as slide:
        plan = plan_tiles(slide, EVERY_TILE)
        os.truncate(path, 1000)
        with pytest.raises(SlideError, match="check the storage"):
            list(read_tiles(slide, plan, sizes=[224]))
