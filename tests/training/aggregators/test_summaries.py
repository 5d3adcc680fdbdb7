import pickle

import numpy as np
import pytest
from planted_bags import fit, planted_cohort, small

from eigenslide.core.errors import InputError
from eigenslide.training.aggregators.summaries import (
    Components,
    Histogram,
    Max,
    Mean,
    MeanProbability,
    Votes,
    merge,
)


def test_the_largest_pca_serves_the_others():
    needs = [Components(2), Mean(), Components(90), Components(8), Histogram(5), Histogram(10)]
    served = merge(pickle.loads(pickle.dumps(needs)))
    assert [served[need].key for need in needs] == [
        *("components-90", "mean", "components-90", "components-90"),
        *("histogram-5", "histogram-10"),
    ]
    assert Mean() != Max()


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", ["cimil", "anchored"])
def test_a_larger_pca_gives_the_same_model(name):
    own, shared = small(name, epochs=1), small(name, epochs=1)
    bags, labels, _ = planted_cohort(own, 6, seed=0)
    shared.fit([[Components(12).compute(bag)] for bag in bags], labels, seed=0)
    np.testing.assert_equal(shared.state(), fit(own, bags, labels).state())


def test_a_probability_on_an_edge_falls_in_the_bin_above():
    tiles = (np.arange(11) / 10).astype(np.float32)[:, None]
    np.testing.assert_allclose(Histogram(10).compute(tiles) * 11, [1] * 9 + [2])
    np.testing.assert_allclose(Votes().compute(tiles) * 11, [5, 6])


@pytest.mark.parametrize("summary", [Histogram(10), Votes(), MeanProbability()])
@pytest.mark.parametrize("value", [-0.1, 1.1, np.nan])
def test_values_that_are_not_probabilities_are_refused(summary, value):
    with pytest.raises(InputError, match=r"must lie in \[0, 1\]"):
        summary.compute(np.array([[0.5], [value]], np.float32))
