from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from labelled_tiles import SIDE_PX, job_on

from eigenslide.pipelines.embedding.work import SlideRun
from eigenslide.pipelines.slides import open_slide, plan_tiles, read_tiles, write_synthetic_slide
from eigenslide.store.recipe import Tiling
from eigenslide.training.finetuning.batches import RANDOM_VALUES, TilePool, augment, batches
from eigenslide.training.finetuning.finetune import set_aside


def read_all(pool, tiles, side_px):
    found = batches(pool, tiles, size=4, side_px=side_px, threads=2, seeds=None)
    return map(np.concatenate, zip(*found, strict=True))


def test_a_slides_tiles_come_in_the_order_asked_for_and_as_embed_reads_them(tmp_path):
    uri = str(tmp_path / "a.svs")
    write_synthetic_slide(uri, seed=0, planted=True)
    with open_slide(uri) as slide:
        plan = plan_tiles(slide, Tiling())
        plain = np.concatenate([b.pixels[64] for b in read_tiles(slide, plan, sizes=[64])])
    pool = TilePool([SlideRun(uri, 0.5, plan)] * 2, np.array([len(plan)] * 2), np.array([1, 0]))
    tiles = np.random.default_rng(0).integers(2 * len(plan), size=30)
    pixels, labels = read_all(pool, tiles, 64)
    assert np.array_equal(pixels, plain[tiles % len(plan)])
    assert np.array_equal(labels, tiles < len(plan))


def test_a_damaged_tile_gives_way_to_another_with_its_label(labelled_tiles, tiny_encoder, tmp_path):
    pool = job_on(labelled_tiles, tiny_encoder, tmp_path).pool
    missing = replace(pool.runs[1], files=[str(tmp_path / "gone.png")] * 6)
    pool = replace(pool, runs=[pool.runs[0], missing, *pool.runs[2:]])
    pixels, labels = read_all(pool, np.array([6, 0, 7, 18]), SIDE_PX)
    red, _, blue = pixels.mean(axis=(1, 2)).T
    assert np.array_equal(blue > red, labels)


@given(st.lists(st.integers(1, 40), min_size=4, max_size=12), st.integers(1, 50))
def test_an_epoch_is_balanced_and_shows_only_its_patients(sizes, most):
    labels, patients = np.arange(len(sizes)) % 3 == 0, np.arange(len(sizes)) != 2
    pool, rng = TilePool([], np.array(sizes), labels.astype(int)), np.random.default_rng(0)
    offered = pool.some_tiles(patients, max_each=most, rng=rng)
    assert len(set(offered)) == pool.count(patients, max_each=most)
    tiles = pool.balanced(offered, count=64, rng=rng)
    assert pool.labels_of(tiles).sum() == 32
    assert 2 not in np.repeat(np.arange(len(sizes)), sizes)[tiles]


@given(st.integers(2, 30), st.floats(0.01, 0.5))
def test_those_set_aside_are_eligible_and_leave_every_class_on_both_sides(each, share):
    labels, eligible = np.arange(2 * each + 2) % 2, np.arange(2 * each + 2) >= 2
    chosen = set_aside(labels, eligible, share=share, seed=0)
    assert not (chosen & ~eligible).any()
    assert set(labels[chosen]) == set(labels[eligible & ~chosen]) == {0, 1}


@given(st.lists(st.booleans(), min_size=3, max_size=3))
def test_flips_alone_lose_no_pixel_and_colour_changes_them(switches):
    tile = np.random.default_rng(0).integers(60, 200, (16, 16, 3), np.uint8)
    out, random = np.empty_like(tile), np.zeros(RANDOM_VALUES)
    random[:3] = -np.array(switches, float)
    augment(tile, random, out=out)
    symmetries = [np.rot90(each, turns) for each in (tile, tile[::-1]) for turns in range(4)]
    assert any(np.array_equal(out, each) for each in symmetries)
    assert np.array_equal(out, tile) != any(switches)
    random[5] = 1
    augment(tile, random, out=out)
    assert abs(out.mean() / tile.mean() - 1.2) < 0.01
