from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted_bags import classes
from scipy.stats import binomtest
from sklearn import metrics as sk

from eigenslide.training.evaluation.scores import Bootstrap
from eigenslide.training.tasks.metrics import auroc
from eigenslide.training.tasks.predictions import Patients, Predictions


def predicted(positive, labels):
    positive = np.array(positive)[:, None]
    scores = np.stack([1 - positive, positive], axis=-1)
    return Predictions(Patients.of(np.array(labels)), scores, (positive >= 0.5).astype(int))


def with_intervals(positive, labels):
    return Bootstrap(100, seed=0).metrics(classes(2), predicted(positive, labels))


@given(st.integers(0, 10_000))
def test_weighted_metrics_equal_scikit_learns_on_the_repeated_patients(seed):
    rng = np.random.default_rng(seed)
    labels, scores = np.arange(30) % 2, rng.integers(0, 6, 30) / 5
    scores[:2], weights = (0, 1), np.append([1, 1], rng.integers(0, 4, 28))
    ours = classes(2).measure(predicted(scores, labels), weights[None].astype(float))
    y, p = labels.repeat(weights), scores.repeat(weights)
    expected = {
        "auroc": sk.roc_auc_score(y, p),
        "auprc": sk.average_precision_score(y, p),
        "f1": sk.f1_score(y, p >= 0.5),
        "kappa": sk.cohen_kappa_score(y, p >= 0.5),
        "accuracy": sk.accuracy_score(y, p >= 0.5),
        "balanced_accuracy": sk.balanced_accuracy_score(y, p >= 0.5),
        "sensitivity": sk.recall_score(y, p >= 0.5),
        "specificity": sk.recall_score(y, p >= 0.5, pos_label=0),
        "npv": sk.precision_score(y, p >= 0.5, pos_label=0),
    }
    assert {name: values[0] for name, values in ours.items()} == pytest.approx(expected)


def test_more_classes_are_averaged_one_against_the_rest():
    labels, p = np.arange(60) % 3, np.random.default_rng(0).dirichlet([1, 1, 1], 60)
    predictions = Predictions(Patients.of(labels), p[:, None], p.argmax(1)[:, None])
    ours = classes(3).measure(predictions, np.ones((1, 60)))
    assert ours["auroc"][0] == pytest.approx(sk.roc_auc_score(labels, p, multi_class="ovr"))
    assert ours["f1"][0] == pytest.approx(sk.f1_score(labels, p.argmax(1), average="macro"))
    assert ours["kappa"][0] == pytest.approx(sk.cohen_kappa_score(labels, p.argmax(1)))


def test_an_offset_between_fold_models_leaves_the_auroc_alone():
    positive, folds = np.arange(20) % 2 == 1, np.arange(20) // 10
    scores = (positive + 5.0 * folds)[:, None]
    assert auroc(scores, positive, np.ones((1, 20)), folds) == [1]


def test_draws_are_judged_one_by_one_and_never_averaged():
    positive, scores = np.arange(40) % 2 == 1, np.random.default_rng(0).normal(size=(40, 4))
    each = [sk.roc_auc_score(positive, column) for column in scores.T]
    assert auroc(scores, positive, np.ones((1, 40)), np.zeros(40, int)) == pytest.approx(
        np.mean(each)
    )


@pytest.mark.parametrize(("label", "kept"), [(0, "specificity"), (1, "sensitivity")])
def test_an_undefined_metric_is_none(label, kept):
    found = with_intervals([0.2, 0.7], [label] * 2)
    assert (found.auroc, found.auprc, found.kappa, found.balanced_accuracy) == (None,) * 4
    assert getattr(found, kept) == 0.5
    assert "auroc" not in found.intervals


def test_a_few_patients_called_rightly_do_not_give_certainty():
    labels = [0] * 20 + [1] * 3
    found = with_intervals(labels, labels)
    for metric, successes in {"sensitivity": 3, "specificity": 20, "auroc": 3}.items():
        exact = binomtest(successes, successes).proportion_ci()
        assert found.intervals[metric] == pytest.approx(tuple(exact))


@pytest.mark.parametrize("positives", [[0.1], [0.9], [0.1, 0.1], [0.1] * 12])
def test_a_few_patients_who_agree_give_a_wide_interval(positives):
    labels = np.array([1] * len(positives) + [0] * 30)
    metrics = with_intervals([*positives, *[0.2] * 30], labels)
    exact = binomtest(sum(p > 0.5 for p in positives), len(positives)).proportion_ci()
    assert metrics.intervals["sensitivity"] == pytest.approx(tuple(exact))


def test_patients_in_folds_of_one_class_lend_the_auroc_no_certainty():
    labels, folds = np.array([0] * 24 + [1] * 24 + [0, 1] * 4), np.repeat(range(4), [24, 24, 4, 4])
    perfect = replace(predicted(labels, labels), patients=Patients.of(labels, folds=folds))
    assert not Bootstrap(100, seed=0).metrics(classes(2), perfect).beats_chance
