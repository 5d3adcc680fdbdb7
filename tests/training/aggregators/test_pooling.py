import numpy as np
import pytest
from planted_bags import WIDTH, fit, planted_cohort, small, summarise
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight


@pytest.mark.parametrize("n_classes", [2, 3])
def test_is_a_class_balanced_logistic_regression(n_classes):
    model = small("mean", n_classes=n_classes, C=4)
    bags, labels, _ = planted_cohort(model, 30, seed=0)
    labels[:10] = 0
    rows = np.array(summarise(model, bags))
    weights = compute_sample_weight("balanced", labels)
    scaled = StandardScaler().fit_transform(rows, sample_weight=weights)
    expected = LogisticRegression(alpha=WIDTH / 4, class_weight="balanced").fit(scaled, labels)
    found = fit(model, bags, labels).predict(rows)
    np.testing.assert_allclose(found, expected.predict_proba(scaled), atol=1e-3)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", ["mean", "anchored", "abmil"])
def test_a_feature_that_was_dead_in_training_does_not_swamp_the_rest(name):
    model = small(name)
    bags, labels, _ = planted_cohort(model, 20, seed=0)
    for bag in bags:
        bag[:, 0] = 0
    bags[0][0, 0] = 1e-5
    before = fit(model, bags, labels).predict(summarise(model, bags))
    for bag in bags:
        bag[:, 0] = 1e-3
    np.testing.assert_allclose(model.predict(summarise(model, bags)), before, atol=0.1)
