"""Synthetic bags in which a minority of tiles carries the label."""

import numpy as np

from eigenslide.training.aggregators.registry import aggregator_class
from eigenslide.training.tasks.classification import Classification

WIDTH = 16
SMALL = {"hidden": 16, "gate": 8, "query": 8, "epochs": 6, "learning_rate": 0.01, "eigenvectors": 3}


def small(name, *, n_classes=2, **values):
    """An unfitted aggregator of a size that trains in a moment."""
    cls = aggregator_class(name)
    known = {key: value for key, value in SMALL.items() if hasattr(cls.Settings, key)}
    width = WIDTH if cls.takes == "features" else 1 if n_classes == 2 else n_classes
    return cls(cls.configure(known | values), width=width, task=classes(n_classes))


def planted_bag(model, label, n_tiles, rng):
    """Tiles for `model`, and which are planted. Class 0 has none."""
    planted = rng.permutation(n_tiles) < n_tiles * 0.3 * (label > 0)
    if model.takes == "features":
        tiles = rng.normal(size=(n_tiles, model.width))
        tiles[planted, 2 * label : 2 * label + 2] += 4
        return (3 * tiles + 10).astype(np.float16), planted
    concentration = np.ones((n_tiles, model.n_classes))
    concentration[np.arange(n_tiles), planted * label] = 8
    tiles = rng.gamma(concentration)
    tiles /= tiles.sum(axis=1, keepdims=True)
    return tiles[:, -model.width :].astype(np.float32), planted


def planted_cohort(model, n_patients, *, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(n_patients) % model.n_classes
    bags, planted = zip(
        *(planted_bag(model, label, rng.integers(20, 40), rng) for label in labels), strict=True
    )
    return bags, labels, planted


def fit(model, bags, labels, *, seed=0):
    model.fit([[summary] for summary in summarise(model, bags)], labels, seed=seed)
    return model


def summarise(model, bags):
    summaries = [model.summary.compute(bag).view() for bag in bags]
    for summary in summaries:
        summary.flags.writeable = False
    return summaries


def classes(count):
    return Classification(classes=tuple(map(str, range(count))))
