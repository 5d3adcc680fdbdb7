"""Attention MIL on a public benchmark."""

import numpy as np
import pytest
from tuning_cohorts import search_here, write_cohort

from eigenslide.store import Recipe


@pytest.mark.slow
def test_attention_finds_the_musks(real_data, tmp_path):
    rows = np.loadtxt(real_data / "classic-mil/musk1.csv", delimiter=",")
    molecules = [rows[rows[:, 1] == bag] for bag in np.unique(rows[:, 1])]
    cohort = write_cohort(
        tmp_path,
        [molecule[:, 2:] for molecule in molecules],
        [int(molecule[:, 0].max()) for molecule in molecules],
        recipe=Recipe(width=rows.shape[1] - 2, imported={}),
    )
    _, found, _ = search_here(cohort, aggregator="abmil", set={"learning_rate": 5e-4, "epochs": 5})
    assert found.cv.auroc > 0.85
    assert found.cv.accuracy > 0.78
