import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted_bags import classes
from scipy.stats import ks_2samp

from eigenslide.training.evaluation.shortcuts import Draws, matched_draws, shortcuts, size_predicts
from eigenslide.training.tasks.predictions import Patients

LABELS = np.arange(120) % 2
NOISE = np.random.default_rng(0).integers(10, size=120)
LARGER = 5 + NOISE + 20 * LABELS
IN_THE_MIDDLE = 5 + NOISE + np.where(LABELS, 20, 40 * (np.arange(120) % 4 == 0))


@pytest.mark.parametrize("sizes", [LARGER, IN_THE_MIDDLE], ids=["larger", "in the middle"])
def test_a_telling_size_is_noticed_reported_and_matched_away(sizes):
    assert size_predicts(classes(2), LABELS, sizes, level=0.01)
    assert shortcuts(classes(2), Patients.of(LABELS), sizes, None).bag_size > 0.9
    matched = np.array([d.sizes for d in matched_draws(sizes, LABELS, draws=8, seed=0)])
    assert ks_2samp(matched[LABELS == 0].ravel(), matched[LABELS == 1].ravel()).statistic < 0.03


@pytest.mark.parametrize("sizes", [5 + NOISE, np.full(120, 7)])
def test_an_unrelated_size_is_left_alone(sizes):
    assert not size_predicts(classes(2), LABELS, sizes, level=0.05)


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 2)), min_size=1))
def test_no_sub_bag_is_empty_or_larger_than_its_bag(patients):
    sizes, labels = np.transpose(patients)
    for size, draws in zip(sizes, matched_draws(sizes, labels, draws=3, seed=1), strict=True):
        assert 1 <= min(draws.sizes) <= max(draws.sizes) <= size


def test_tile_order_changes_no_sub_bag():
    rng = np.random.default_rng(0)
    tiles, draws = rng.normal(size=(30, 4)).astype(np.float16), Draws((3, 9), seed=5)
    shuffled = rng.permutation(tiles)
    for ours, theirs in zip(draws.rows(tiles), draws.rows(shuffled), strict=True):
        assert (tiles[ours] == shuffled[theirs]).all()
