"""What a search is, and building one from the options of `tune`, before any compute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.recipe import Recipe
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.registry import DEFAULTS, Configuration
from eigenslide.training.aggregators.summaries import Summary, merge
from eigenslide.training.data.bags import BagRef
from eigenslide.training.data.cohort import NO_FOLD, Cohort, read_cohort
from eigenslide.training.data.dataset import Dataset, Notes, checked_dataset
from eigenslide.training.data.splits import training_folds
from eigenslide.training.evaluation.scores import Bootstrap
from eigenslide.training.model.trained import check_model_name
from eigenslide.training.settings import BagSize, TuneSettings
from eigenslide.training.tasks.base import Decision, DecisionRule, Task
from eigenslide.training.tasks.covariates import Covariate, fit_decision
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tuning.space import Range, default_aggregators, lists_several, search_space

SIZE_TEST_LEVEL = 0.05
STEADY_BAG_TILES = 32


@dataclass(frozen=True)
class Resources:
    gpus_per_fit: float | None
    memory_gb: float


@dataclass(frozen=True)
class SearchInput:
    """The training patients' bags in one feature set."""

    features: FeatureSet
    train: Dataset
    bags: Sequence[BagRef]
    folds: Array
    summaries: Sequence[Summary]
    """What is computed from each bag. One PCA serves every count of eigenvectors."""

    def summary_for(self, need: Summary) -> Summary:
        return next((each for each in self.summaries if each.serves(need)), need)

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
        pairs = np.ndindex(len(self.bags), self.folds.max() + 1)
        return list(dict.fromkeys(self.bag(patient, fold) for patient, fold in pairs))


@dataclass(frozen=True)
class SearchSpec:
    """All that a search depends on. Test patients are no part of it."""

    name: str
    """Of the model that it makes."""
    target: str
    event_column: str | None
    inputs: Mapping[str, SearchInput]
    """By feature set. They hold the same patients, in the same order."""
    bag_size: BagSize
    folds: Array
    """The fold that each patient is held out in. A patient with `NO_FOLD` is only trained on."""
    space: Sequence[Configuration]
    """From the simplest. A range is represented by its two ends."""
    ranges: Mapping[str, Mapping[str, Range]]
    """By aggregator and setting."""
    strategy: Literal["grid", "halving", "optuna"]
    max_trials: int
    """Of Optuna's."""
    drops_trailing_networks: bool
    """The user named no aggregator, so none needs to be seen through."""
    rule: DecisionRule
    covariates: Sequence[Covariate]
    seed: int
    bootstrap: Bootstrap
    resources: Resources

    @property
    def train(self) -> Dataset:
        return next(iter(self.inputs.values())).train

    @property
    def task(self) -> Task:
        return self.train.task

    @property
    def n_folds(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def validated(self) -> Patients:
        """The patients who get an out-of-fold score."""
        return self.train.patients(self.folds, self.covariates).take(self.folds != NO_FOLD)

    @cached_property
    def fold_order(self) -> list[int]:
        """From the fold whose score says the most. One of a single class says nothing."""

        def evidence(fold: int) -> int:
            own, task = self.validated.take(self.validated.folds == fold), self.task
            best = task.main_score(task.ideal_scores(own.targets)[:, None], own, own.once())
            return 0 if np.isnan(best[0]) else task.sample_size(task.main_metric(), own)

        return sorted(range(self.n_folds), key=evidence, reverse=True)

    @cached_property
    def draws(self) -> int:
        drawn = (bag.draws for each in self.inputs.values() for bag in each.bags)
        return max(len(draws.sizes) if draws else 1 for draws in drawn)

    def aggregator(self, configuration: Configuration) -> Aggregator[Any]:
        recipe = self.inputs[configuration.features].features.recipe
        return configuration.build(recipe.fold_width, self.task)

    def complexity(self, configuration: Configuration) -> tuple[object, ...]:
        """Sorts from the simplest, and then as listed."""
        if configuration not in self._complexities:
            own = self.aggregator(configuration).complexity
            self._complexities[configuration] = own, len(self.space), repr(configuration)
        return self._complexities[configuration]

    @cached_property
    def _complexities(self) -> dict[Configuration, tuple[object, ...]]:
        return {c: (self.aggregator(c).complexity, i, "") for i, c in enumerate(self.space)}

    def fit_decision(self, scores: Array, patients: Patients, weights: Array) -> Decision:
        return fit_decision(self.task, self.rule, self.covariates, scores, patients, weights)


def build_spec(settings: TuneSettings, notes: Notes) -> tuple[SearchSpec, dict[str, Dataset]]:
    """The search, and the test split in each feature set. That may be empty."""
    check_model_name(settings.model)
    cohort, store = read_cohort(settings.labels, settings), FeatureStore.of(settings)
    sets = {name: store.open(name).as_it_is_now() for name in settings.features}
    trains, folds, tests = _divided(cohort, sets, settings, notes)
    train, task = next(iter(trains.values())), cohort.task
    travels = settings.hospital_folds is not False and len(set(train.hospitals or ())) > 1
    recipes = {name: features.recipe for name, features in sets.items()}
    searched = {
        name: settings.aggregator
        or default_aggregators(recipes[name], typical_tiles=float(np.median(each.sizes)))
        for name, each in trains.items()
    }
    quick = not settings.aggregator and settings.search != "grid"
    space, ranges = search_space(
        searched, settings.set, recipes, task, across_hospitals=travels, quick=quick
    )
    fixed = _is_fixed_protocol(settings, recipes[space[0].features], space, train)
    bag_size = "keep" if fixed else settings.bag_size
    bags = _bags(trains, folds, bag_size, settings.seed, notes)
    inputs = {}
    for name, features in sets.items():
        own = [c.build(features.recipe.fold_width, task) for c in space if c.features == name]
        served = merge(filter(None, (s for a in own for s in (a.summary, a.warm_up_summary))))
        summaries = list(dict.fromkeys(served.values()))
        inputs[name] = SearchInput(features, trains[name], bags[name], folds, summaries)
    spec = SearchSpec(
        name=settings.model,
        target=settings.target,
        event_column=settings.event_column,
        inputs=inputs,
        bag_size=bag_size,
        folds=folds,
        space=space,
        ranges=ranges,
        strategy=_strategy(settings, has_ranges=any(ranges.values())),
        max_trials=settings.trials,
        drops_trailing_networks=quick and settings.search == "auto" and not any(ranges.values()),
        rule=task.decision_rule(settings, train.clinical or ()),
        covariates=[Covariate.fit(*each) for each in train.covariates.items()],
        seed=settings.seed,
        bootstrap=Bootstrap(settings.bootstraps, settings.seed),
        resources=Resources(settings.gpus_per_fit, settings.memory_gb),
    )
    return spec, tests


def _strategy(settings: TuneSettings, *, has_ranges: bool) -> Literal["grid", "halving", "optuna"]:
    """Values that the user lists are there to be compared, so each gets every fold."""
    if has_ranges and settings.search == "grid":
        raise InputError("a grid can't hold a range; list its values, or omit --search grid")
    if settings.search != "auto":
        return settings.search
    return "optuna" if has_ranges else "grid" if lists_several(settings.set) else "halving"


def _divided(
    cohort: Cohort, sets: Mapping[str, FeatureSet], settings: TuneSettings, notes: Notes
) -> tuple[dict[str, Dataset], Array, dict[str, Dataset]]:
    """The patients whom every set has: for training, their folds, and for the test."""
    # Features that were learned in folds dictate the folds, so they come first.
    first, *others = sorted(sets, key=lambda name: sets[name].recipe.folds is None)
    datasets = {
        name: checked_dataset(
            cohort, features, settings, notes if name == first else Notes(quiet=True)
        )
        for name, features in sets.items()
    }
    if others:
        datasets = _with_shared_patients(datasets, notes)
    _, folds, _ = division = training_folds(
        datasets[first], settings, notes, recipe=sets[first].recipe
    )
    divisions = {first: division}
    for name in others:
        own, recipe = datasets[name], sets[name].recipe
        if recipe.folds:
            divisions[name] = training_folds(own, settings, Notes(quiet=True), recipe=recipe)
        else:
            divisions[name] = own.take(~own.in_split("test")), folds, own.take(own.in_split("test"))
        if (divisions[name][1] != folds).any():
            raise InputError(
                f"{first!r} and {name!r} were trained in different folds; tune each alone"
            )
    return {n: divisions[n][0] for n in sets}, folds, {n: divisions[n][2] for n in sets}


def _with_shared_patients(datasets: Mapping[str, Dataset], notes: Notes) -> dict[str, Dataset]:
    ids = {name: set(dataset.patient_ids) for name, dataset in datasets.items()}
    anywhere = set().union(*ids.values())
    lacking = {
        p: f"no slide in {name!r}" for name, own in ids.items() for p in sorted(anywhere - own)
    }
    if len(lacking) == len(anywhere):
        raise InputError(f"the feature sets {some_of(datasets)} have no labelled patient in common")
    if lacking:
        notes.add(
            f"left out, as only some of the feature sets have them ({len(lacking):,}): "
            f"{some_of(lacking)}"
        )
    copies = [group for dataset in datasets.values() for group in dataset.copies]
    return {
        name: replace(
            dataset.take(np.array([patient not in lacking for patient in dataset.patient_ids])),
            excluded={**dataset.excluded, **lacking},
            copies=copies,
        )
        for name, dataset in datasets.items()
    }


def _bags(
    trains: Mapping[str, Dataset], folds: Array, bag_size: BagSize, seed: int, notes: Notes
) -> dict[str, list[BagRef]]:
    """If one set's sizes are matched, all are, so that none has more evidence than another."""
    match = partial(Dataset.match_sizes, level=SIZE_TEST_LEVEL, seed=seed, parts=folds == NO_FOLD)
    if any(match(train, "keep").size_predicts_label for train in trains.values()):
        bag_size = "match" if bag_size == "auto" else bag_size
        notes.add(
            "bag size predicts the label, so "
            + (
                "models are trained and compared on sub-bags whose sizes don't"
                if bag_size == "match"
                else "compare the winner with bag size alone: bags are kept whole (see --bag-size)"
            )
        )
    return {name: match(train, bag_size).bags for name, train in trains.items()}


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
