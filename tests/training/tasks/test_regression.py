import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mean_absolute_error, r2_score

from eigenslide.training.tasks.predictions import Patients, Predictions
from eigenslide.training.tasks.regression import Regression, Scale

seeds = st.integers(0, 10_000)


@given(seeds)
def test_weighted_metrics_equal_scipys_on_the_repeated_patients(seed):
    rng = np.random.default_rng(seed)
    observed = rng.normal(1000, 2, 40).round()
    predicted, weights = (observed + rng.normal(size=40)).round(), rng.integers(0, 4, 40)
    predictions = Predictions.of(Patients.of(observed), predicted[:, None, None])
    ours = Regression().measure(predictions, weights[None].astype(float))
    both = observed.repeat(weights), predicted.repeat(weights)
    assert {name: values[0] for name, values in ours.items()} == pytest.approx(
        {
            "spearman": stats.spearmanr(*both).statistic,
            "pearson": stats.pearsonr(*both).statistic,
            "r2": r2_score(*both),
            "mae": mean_absolute_error(*both),
        }
    )


def test_offsets_of_fold_models_and_constant_scores_give_no_correlation_of_their_own():
    folds, values = np.arange(40) // 20, np.arange(40.0)
    patients = Patients.of(values, folds=folds)
    for scores, expected in ((values - 100 * folds, 1), (0.1 + 5.0 * folds, 0)):
        measured = Regression().measure(
            Predictions.of(patients, scores[:, None, None]), patients.once()
        )
        assert [measured["spearman"][0], measured["pearson"][0]] == pytest.approx([expected] * 2)


@given(seeds, st.sampled_from([0, 0.7, 0.97]))
def test_a_scale_keeps_the_order_and_can_be_undone(seed, zeros):
    rng = np.random.default_rng(seed)
    values = np.append(np.exp(2 * rng.normal(size=200)) * (rng.random(200) >= zeros), 1e3)
    scale, probes = Scale.fit(values), np.linspace(-10, 2 * values.max(), 50)
    assert (np.diff(scale.standardise(probes)) > 0).all()
    probes = probes[probes >= scale.soft_floor]
    assert scale.restore(scale.standardise(probes)) == pytest.approx(probes)
    assert np.abs(scale.standardise(values)).max() < 4


@pytest.mark.parametrize("ones", [1, 10, 50, 90, 99])
def test_two_values_make_two_strata_however_they_are_tied(ones):
    values = (np.arange(100) < ones).astype(float)
    assert Regression().strata(values).codes.tolist() == values.tolist()


def test_a_measurement_that_is_never_negative_is_never_predicted_so():
    scale = Scale.fit(np.append(np.zeros(80), np.arange(1.0, 21)))
    restored = scale.restore(np.linspace(-9, 3, 50))
    assert restored.min() > 0
    assert (np.diff(restored) > 0).all()
