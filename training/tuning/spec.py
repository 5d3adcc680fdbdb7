"""What a search is, and building one from the options of `tune`, before any compute."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.recipe import Recipe
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.registry import DEFAULTS, Configuration
from eigenslide.training.aggregators.summaries import Summary, merge
from eigenslide.training.data.bags import BagRef
from eigenslide.training.data.cohort import NO_FOLD, read_cohort
from eigenslide.training.data.dataset import Dataset, Notes, checked_dataset
from eigenslide.training.data.splits import training_folds
from eigenslide.training.evaluation.scores import Bootstrap
from eigenslide.training.model.trained import check_model_name
from eigenslide.training.settings import BagSize, TuneSettings
from eigenslide.training.tasks.base import DecisionRule, Task
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tuning.space import configurations

SIZE_TEST_LEVEL = 0.05
STEADY_BAG_TILES = 32


@dataclass(frozen=True)
class Resources:
    gpus_per_fit: float | None
    memory_gb: float


@dataclass(frozen=True)
class SearchSpec:
    """All that a search depends on. Test patients are no part of it."""

    name: str
    """Of the model that it makes."""
    target: str
    features: FeatureSet
    train: Dataset
    bags: Sequence[BagRef]
    bag_size: BagSize
    folds: Array
    """The fold that each patient is held out in. A patient with `NO_FOLD` is only trained on."""
    space: Sequence[Configuration]
    """From the simplest."""
    max_trials: int | None
    """None tries every configuration on every fold."""
    rule: DecisionRule
    seed: int
    bootstrap: Bootstrap
    resources: Resources

    @property
    def task(self) -> Task:
        return self.train.task

    @property
    def n_folds(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def validated(self) -> Patients:
        """The patients who get an out-of-fold score."""
        return self.train.patients(self.folds).take(self.folds != NO_FOLD)

    @cached_property
    def draws(self) -> int:
        return max(len(bag.draws.sizes) if bag.draws else 1 for bag in self.bags)

    @cached_property
    def summaries(self) -> list[Summary]:
        """What is computed from each bag. One PCA serves every count of eigenvectors."""
        served = merge(self.aggregator(each).summary for each in self.space)
        return list(dict.fromkeys(served.values()))

    def summary_for(self, aggregator: Aggregator[Any]) -> Summary:
        need = aggregator.summary
        return next((each for each in self.summaries if each.serves(need)), need)

    def aggregator(self, configuration: Configuration) -> Aggregator[Any]:
        return configuration.build(self.features.recipe.fold_width, self.task)

    def bag(self, patient: int, fold: int) -> BagRef:
        """A patient's tiles as one fold's fit sees them.

        Learned features are comparable only within one network, so all come from the fold's.
        Learned probabilities are overconfident on a network's own training tiles, so each
        patient's come from the network that held that patient out.
        """
        recipe = self.features.recipe
        if recipe.folds is None:
            return self.bags[patient]
        block = int(self.folds[patient]) if recipe.holds == "probabilities" else fold
        return replace(self.bags[patient], block=block)

    @cached_property
    def all_bags(self) -> list[BagRef]:
        """What any fit reads."""
        pairs = np.ndindex(len(self.bags), self.n_folds)
        return list(dict.fromkeys(self.bag(patient, fold) for patient, fold in pairs))


def build_spec(settings: TuneSettings, notes: Notes) -> tuple[SearchSpec, Dataset]:
    """The search, and the test split, which may be empty."""
    check_model_name(settings.model)
    cohort = read_cohort(settings.labels, settings)
    features = FeatureStore.of(settings).open(settings.features).as_it_is_now()
    dataset = checked_dataset(cohort, features, settings, notes)
    train, folds, test = training_folds(dataset, settings, notes, recipe=features.recipe)
    space = configurations(settings.aggregator, settings.set, features.recipe, cohort.task)
    fixed = _is_fixed_protocol(settings, features.recipe, space, train)
    bag_size = "keep" if fixed else settings.bag_size
    bags, predictive, matched = train.match_sizes(
        bag_size, level=SIZE_TEST_LEVEL, seed=settings.seed, parts=folds == NO_FOLD
    )
    if predictive:
        notes.add(
            "bag size predicts the label, so "
            + (
                "models are trained and compared on sub-bags whose sizes are alike in every class"
                if matched
                else "compare the winner with bag size alone: bags are kept whole (see --bag-size)"
            )
        )
    spec = SearchSpec(
        name=settings.model,
        target=settings.target,
        features=features,
        train=train,
        bags=bags,
        bag_size=bag_size,
        folds=folds,
        space=space,
        max_trials=settings.trials if settings.search == "optuna" else None,
        rule=cohort.task.decision_rule(settings, train.clinical or ()),
        seed=settings.seed,
        bootstrap=Bootstrap(settings.bootstraps, settings.seed),
        resources=Resources(settings.gpus_per_fit, settings.memory_gb),
    )
    return spec, test


def _is_fixed_protocol(
    settings: TuneSettings, recipe: Recipe, space: Sequence[Configuration], train: Dataset
) -> bool:
    """Whether bag size has no way in, so that a published protocol can keep its whole bags.

    Nothing is selected, the threshold is given, and the model sees only shares of tile
    probabilities, which are as steady in a large bag as in a very large one.
    """
    strata = train.strata.codes
    return (
        settings.bag_size == "auto"
        and settings.threshold is not None
        and recipe.holds == "probabilities"
        and len(space) == 1
        and space[0].aggregator in DEFAULTS["probabilities"]
        and all(np.median(train.sizes[strata == s]) >= STEADY_BAG_TILES for s in np.unique(strata))
    )
