import pickle
import tracemalloc
from functools import cache
from itertools import product

import numpy as np
import pytest
import safetensors.numpy
from planted_bags import fit, planted_bag, planted_cohort, small, summarise
from sklearn.metrics import roc_auc_score

from eigenslide.core.errors import InputError
from eigenslide.training.aggregators.registry import BUILT_IN, aggregator_class

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("one_thread")]
# The network on pixels needs images, and has the same checks in test_idh1.py.
ON_VECTORS = set(BUILT_IN) - {"idh1"}
every = pytest.mark.parametrize("name", sorted(ON_VECTORS - {"constant"}))
learners = pytest.mark.parametrize(
    "name", sorted(ON_VECTORS - {"counting", "averaging", "constant"})
)
class_counts = pytest.mark.parametrize("n_classes", [2, 3])


@cache
def trained(name, n_classes):
    model = small(name, n_classes=n_classes)
    bags, labels, _ = planted_cohort(model, 16 * n_classes, seed=0)
    return fit(model, bags, labels)


def brief(name, **values):
    settings = aggregator_class(name).Settings
    values |= {"epochs": 2, "tiles_per_step": 16}
    return small(name, **{key: value for key, value in values.items() if hasattr(settings, key)})


def predict(model, bags):
    return model.predict(summarise(model, bags))


@every
@class_counts
def test_learns_a_planted_signal(name, n_classes):
    model = trained(name, n_classes)
    bags, labels, _ = planted_cohort(model, 30, seed=1)
    probabilities = predict(model, bags)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    for label in range(n_classes):
        assert roc_auc_score(labels == label, probabilities[:, label]) > 0.9


# These tiles are too common for `rare`, whose scores test_rare.py checks.
@pytest.mark.parametrize("name", sorted(ON_VECTORS - {"constant", "rare"}))
@class_counts
def test_tile_scores_find_the_planted_tiles(name, n_classes):
    model = trained(name, n_classes)
    found = [
        roc_auc_score(planted, model.tile_scores(bag, class_index=label))
        for bag, label, planted in zip(*planted_cohort(model, 12, seed=1), strict=True)
        if label
    ]
    assert np.mean(found) > 0.85


@every
@class_counts
def test_saved_state_predicts_the_same(name, n_classes):
    model = trained(name, n_classes)
    bags, _, _ = planted_cohort(model, 3, seed=1)
    loaded = small(name, n_classes=n_classes)
    loaded.load_state(safetensors.numpy.load(safetensors.numpy.save(model.state())))
    np.testing.assert_array_equal(predict(loaded, bags), predict(model, bags))
    np.testing.assert_array_equal(loaded.tile_scores(bags[1]), model.tile_scores(bags[1]))


@every
def test_tile_order_changes_neither_weights_nor_scores(name):
    bags, labels, _ = planted_cohort(brief(name), 8, seed=0)
    orders = [np.random.default_rng(0).permutation(len(bag)) for bag in bags]
    shuffled = [bag[order] for bag, order in zip(bags, orders, strict=True)]
    first, second = fit(brief(name), bags, labels), fit(brief(name), shuffled, labels)
    np.testing.assert_equal(first.state(), second.state())
    np.testing.assert_array_equal(predict(first, bags), predict(first, shuffled))
    np.testing.assert_allclose(
        first.tile_scores(bags[1])[orders[1]], first.tile_scores(shuffled[1]), atol=1e-5
    )


@every
def test_bags_of_one_two_and_identical_tiles(name):
    bags, labels, _ = planted_cohort(brief(name), 6, seed=0)
    tiny = [bags[0][:1], bags[1][:1], bags[2][:2], bags[3][:2], bags[4][[0, 0, 0]], bags[5]]
    model = fit(brief(name), tiny, labels)
    assert np.isfinite(predict(model, tiny)).all()
    assert predict(model, []).shape == (0, 2)
    for bag in tiny:
        assert np.isfinite(model.tile_scores(bag)).sum() == len(bag)


@every
def test_a_bag_of_400_000_tiles(name):
    # Small blocks spare the transformer's quadratic attention.
    values = {"tiles_per_step": 256, "hidden": 8} if name == "transmil" else {}
    if hasattr(aggregator_class(name).Settings, "epochs"):
        values["epochs"] = 1
    model = small(name, **values)
    rng = np.random.default_rng(0)
    bags = [planted_bag(model, label, size, rng)[0] for label, size in [(0, 9), (1, 400_000)]]
    fit(model, bags, [0, 1])
    assert np.isfinite(predict(model, bags)).all()


@learners
def test_repeating_a_patients_summary_adds_no_weight(name):
    model, repeated = brief(name, kernel="rbf"), brief(name, kernel="rbf")
    bags, labels, _ = planted_cohort(model, 10, seed=0)
    summaries = summarise(model, bags)
    repeated.fit([[s] * (1 + 4 * (i < 3)) for i, s in enumerate(summaries)], labels, seed=0)
    np.testing.assert_allclose(
        repeated.predict(summaries), fit(model, bags, labels).predict(summaries), atol=2e-3
    )


@learners
def test_every_alternative_summary_is_learned_from(name):
    model, both = brief(name), brief(name)
    bags, labels, _ = planted_cohort(model, 8, seed=0)
    summaries, halves = summarise(model, bags), summarise(model, [bag[:8] for bag in bags])
    both.fit(list(zip(summaries, halves, strict=True)), labels, seed=0)
    assert not np.allclose(both.predict(summaries), fit(model, bags, labels).predict(summaries))


@learners
def test_half_precision_summaries_predict_alike(name):
    model = trained(name, 2)
    summaries = summarise(model, planted_cohort(model, 4, seed=1)[0])
    halved = [summary.astype(np.float16) for summary in summaries]
    np.testing.assert_allclose(model.predict(halved), model.predict(summaries), atol=0.01)


@learners
def test_a_class_without_patients_is_refused(name):
    model = brief(name)
    with pytest.raises(InputError, match="every class needs a training patient"):
        fit(model, planted_cohort(model, 2, seed=0)[0], [0, 0])


@every
def test_the_default_grid_is_valid_as_text(name):
    cls = aggregator_class(name)
    assert cls.name == name
    for values in product(*cls.grid.values()):
        given = dict(zip(cls.grid, values, strict=True))
        settings = cls.configure({key: str(value) for key, value in given.items()})
        assert settings == cls.configure(given) == pickle.loads(pickle.dumps(settings))
    with pytest.raises(InputError, match=f"'{name}': there is no setting 'depth'"):
        cls.configure({"depth": 3})


@pytest.mark.parametrize("name", ["abmil", "clam", "dsmil", "varmil", "chowder"])
@class_counts
def test_predicting_in_blocks_is_exact(name, n_classes):
    whole, blocked = trained(name, n_classes), small(name, n_classes=n_classes, tiles_per_step=7)
    blocked.load_state(whole.state())
    bags, _, _ = planted_cohort(whole, 3, seed=1)
    np.testing.assert_allclose(predict(blocked, bags), predict(whole, bags), rtol=1e-3)
    np.testing.assert_allclose(
        blocked.tile_scores(bags[1]), whole.tile_scores(bags[1]), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("name", ["abmil", "clam", "varmil", "cimil"])
def test_tile_scores_average_to_the_logit(name):
    model = trained(name, 2)
    bag = planted_cohort(model, 2, seed=1)[0][1]
    ((negative, positive),) = predict(model, [bag])
    assert model.tile_scores(bag).mean() == pytest.approx(np.log(positive / negative), rel=1e-3)


def test_a_lazy_cohort_is_never_held_whole():
    model = brief("abmil")
    summary, _ = planted_bag(model, 1, 2000, np.random.default_rng(0))

    class Cohort:
        def __len__(self):
            return 40

        def __getitem__(self, patient):
            return [summary.copy()]

    model.fit(Cohort(), [0, 1] * 20, seed=0)
    tracemalloc.start()
    model.fit(Cohort(), [0, 1] * 20, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * summary.nbytes
