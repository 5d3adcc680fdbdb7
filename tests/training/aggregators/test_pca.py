import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from eigenslide.core import arrays as bags
from eigenslide.training.aggregators.summaries import principal_components

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("shape", [(12, 50), (50, 12), (12, 12)])
def test_matches_scikit_learn_signs_included(shape, monkeypatch):
    monkeypatch.setattr(bags, "_BLOCK_VALUES", 64)
    tiles = np.random.default_rng(0).normal(100, 3, shape).astype(np.float16)
    expected = PCA(8, svd_solver="full").fit(tiles.astype(np.float64))
    mean, vectors, spreads = principal_components(tiles, 8)
    np.testing.assert_allclose(mean, expected.mean_)
    np.testing.assert_allclose(vectors, expected.components_, atol=1e-6)
    np.testing.assert_allclose(spreads, expected.singular_values_ / np.sqrt(len(tiles)))


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 1000))
def test_order_and_rank_with_repeated_tiles_and_equal_eigenvalues(n_tiles, width, seed):
    rng = np.random.default_rng(seed)
    tiles = rng.integers(0, 2, (n_tiles, width)).astype(np.float16)
    mean, vectors, spreads = principal_components(tiles, 20)
    assert len(vectors) == np.linalg.matrix_rank(tiles - mean)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(len(vectors)), atol=1e-6)
    np.testing.assert_equal(
        principal_components(rng.permutation(tiles), 20), (mean, vectors, spreads)
    )


@pytest.mark.parametrize("shape", [(100, 20_000), (100_000, 64)])
def test_a_bag_is_never_widened_whole(shape, monkeypatch):
    monkeypatch.setattr(bags, "_BLOCK_VALUES", 1 << 15)
    tiles = np.random.default_rng(0).random(shape, np.float32).astype(np.float16)
    tracemalloc.start()
    principal_components(tiles, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tiles.nbytes
