"""The unit of work: one configuration, fitted without one fold and scored on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save
from threadpoolctl import threadpool_limits

from eigenslide.store.errors import EigenslideError
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.outages import storage_errors
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.summaries import Summary, merge
from eigenslide.training.configuration import Configuration
from eigenslide.training.search.summaries import Lazy, Source, Summaries

OUT_OF_FOLD = "out of fold"


class Fit(NamedTuple):
    configuration: int
    fold: int


class Outcome(NamedTuple):
    """A fit's weights and out-of-fold probabilities as safetensors, or why there are none."""

    content: bytes = b""
    failure: str = ""


@dataclass(frozen=True)
class Job:
    """All that fits depend on. Test patients are no part of it."""

    features: FeatureSet
    sources: Sequence[Source]
    labels: Array
    folds: Array
    """The fold that each patient is held out in. A patient of fold -1 is only trained on."""
    n_classes: int
    configurations: Sequence[Configuration]
    seed: int

    @property
    def n_folds(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def draws(self) -> int:
        return max(len(source.draws.sizes) if source.draws else 1 for source in self.sources)

    @cached_property
    def summaries(self) -> list[Summary]:
        """What is computed for each configuration. One PCA serves every count of eigenvectors."""
        needs = [self.aggregator(i).summary for i in range(len(self.configurations))]
        served = merge(needs)
        return [served[need] for need in needs]

    def aggregator(self, configuration: int) -> Aggregator[Any]:
        width = self.features.recipe.fold_width
        return self.configurations[configuration].build(width, self.n_classes)

    def source(self, patient: int, fold: int) -> Source:
        """A patient's tiles as one fold's fit sees them.

        Learned features are comparable only within one network, so all come from the fold's.
        Learned probabilities are overconfident on a network's own training tiles, so each
        patient's come from the network that held that patient out.
        """
        recipe = self.features.recipe
        if recipe.folds is None:
            return self.sources[patient]
        block = int(self.folds[patient]) if recipe.holds == "probabilities" else fold
        return replace(self.sources[patient], block=block)

    @cached_property
    def all_sources(self) -> list[Source]:
        """What any fit reads."""
        pairs = np.ndindex(len(self.sources), self.n_folds)
        return list(dict.fromkeys(self.source(patient, fold) for patient, fold in pairs))


def run_fit(job: Job, fit: Fit, summaries: Summaries, *, device: str = "cpu") -> Outcome:
    """Fit on one thread. A configuration that breaks is an outcome, so that the others go on."""
    aggregator, summary = job.aggregator(fit.configuration), job.summaries[fit.configuration]
    train, held_out = np.flatnonzero(job.folds != fit.fold), np.flatnonzero(job.folds == fit.fold)
    bags = Lazy(len(train), lambda i: summaries.of(summary, job.source(train[i], fit.fold)))
    probabilities = np.empty((len(held_out), job.draws, job.n_classes))
    try:
        with threadpool_limits(1), storage_errors():
            aggregator.fit(bags, job.labels[train], seed=job.seed + fit.fold, device=device)
            for row, patient in enumerate(held_out.tolist()):
                source = job.source(patient, fit.fold)
                probabilities[row] = aggregator.predict(summaries.of(summary, source))
        if not ((probabilities >= 0) & (probabilities <= 1)).all():
            return Outcome(failure="its scores are NaN, or are not probabilities")
        return Outcome(save({**aggregator.state(), OUT_OF_FOLD: probabilities}))
    except (EigenslideError, OSError):
        raise
    except Exception as error:
        return Outcome(failure=f"{type(error).__name__}: {error}")
