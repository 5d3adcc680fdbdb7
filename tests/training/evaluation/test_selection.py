import numpy as np
import pytest

from eigenslide.training.evaluation.selection import select


@pytest.mark.parametrize(
    ("aurocs", "winner"),
    [
        ((0.70, 0.70, 0.70), 0),
        ((0.70, 0.71, 0.60), 0),
        ((0.70, 0.73, 0.60), 1),
        ((0.70, 0.60, 0.73), 0),
        ((0.70, 0.60, 0.75), 2),
    ],
)
def test_a_rival_needs_one_error_within_an_aggregator_and_two_across(aurocs, winner):
    assert select(np.array(aurocs), 0.02 * (1 - np.eye(3)), ["mean", "mean", "cimil"]) == winner
