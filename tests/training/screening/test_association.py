import numpy as np
import pytest
from sklearn.linear_model import Ridge

from eigenslide.training.aggregators.pooling import PoolingSettings
from eigenslide.training.screening.association import RidgeScreen
from eigenslide.training.tasks.predictions import Patients

COUNT, TARGETS = 400, 6000
RNG = np.random.default_rng(0)
HOSPITALS = np.sort(RNG.choice(12, COUNT, p=RNG.dirichlet(np.ones(12))))
VECTORS = (RNG.normal(size=(COUNT, 40)) + RNG.normal(size=(12, 40))[HOSPITALS]) @ (
    RNG.normal(size=(40, 60)) * 0.85 ** np.arange(40)[:, None]
)
PATIENTS = Patients.of(np.zeros(COUNT), folds=HOSPITALS % 5, hospitals=list(map(str, HOSPITALS)))


@pytest.mark.parametrize("width", [10, 500])
def test_predictions_are_ridge_regressions_out_of_fold(width):
    rng = np.random.default_rng(1)
    rows, targets = rng.normal(size=(COUNT, width)), rng.normal(size=(COUNT, 2))
    ours = RidgeScreen(rows, PATIENTS, PoolingSettings(C=8)).predictions(targets)
    rows, own = rows / rows.std(axis=0), PATIENTS.folds == 1
    theirs = Ridge(width / 2).fit(rows[~own], targets[~own]).predict(rows[own])
    assert ours[own] == pytest.approx(theirs - targets[~own].mean(axis=0), abs=1e-4)


@pytest.mark.parametrize("kind", ["normal", "rare", "missing", "uneven"])
@pytest.mark.parametrize("by_hospital", [0, 1], ids=["shuffled", "by hospital alone"])
def test_p_values_hold_where_hospitals_differ_in_stain_and_label(kind, by_hospital):
    rng = np.random.default_rng(2)
    levels = by_hospital * rng.normal(size=(12, TARGETS))[HOSPITALS]
    noise = rng.normal(size=(COUNT, TARGETS))
    targets = {
        "normal": levels + noise,
        "rare": (levels / 2 + noise > 1.8).astype(float),
        "missing": np.where(rng.random(noise.shape) < 0.5, np.nan, levels + noise),
        "uneven": levels + noise * np.exp(levels),
    }[kind]
    p = RidgeScreen(VECTORS, PATIENTS, PoolingSettings(C=1, hospital_penalty=2)).p_values(targets)
    for level in (0.05, 0.01, 0.001):
        expected = level * TARGETS
        assert (p < level).sum() < expected + 3 * np.sqrt(expected)
    assert (p < 0.05).mean() > 0.03


def test_a_weak_signal_is_found_and_a_label_of_whole_hospitals_is_not():
    signal = VECTORS[:, 0] / VECTORS[:, 0].std() + 2 * np.random.default_rng(3).normal(size=COUNT)
    targets = np.column_stack([signal, VECTORS[np.searchsorted(HOSPITALS, HOSPITALS), 0]])
    found, fixed = RidgeScreen(VECTORS, PATIENTS, PoolingSettings(C=1)).p_values(targets)
    assert found < 0.001
    assert fixed == 1
