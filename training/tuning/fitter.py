"""Running trials. Networks on tiles train side by side, so that they share each read of a bag."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from safetensors.numpy import save
from threadpoolctl import threadpool_limits

from eigenslide.core.arrays import Array
from eigenslide.core.errors import EigenslideError, storage_errors
from eigenslide.training.aggregators.base import FIRST_NETWORK_FAMILY, Aggregator
from eigenslide.training.aggregators.summaries import Summary
from eigenslide.training.data.bags import Lazy, Summaries, read_ahead
from eigenslide.training.tuning.fits import OUT_OF_FOLD, Trial, TrialResult
from eigenslide.training.tuning.spec import SearchSpec

if TYPE_CHECKING:
    from eigenslide.training.aggregators.fitting import Fitting
    from eigenslide.training.aggregators.tiles import TileAggregator

MAX_GROUP = 16


class Advance(NamedTuple):
    """How much of a group's work was just done, counted in fits, and the trials that it ended."""

    fits: float
    results: dict[Trial, TrialResult]


def grouped(spec: SearchSpec, trials: Sequence[Trial], *, slots: int) -> list[list[Trial]]:
    """Trials that share reads, or are too short to send singly, with a group for every slot."""
    alike: dict[object, list[Trial]] = defaultdict(list)
    for trial in trials:
        aggregator, name = spec.aggregator(trial.configuration), trial.configuration.features
        if aggregator.sample_size:
            learned = spec.inputs[name].features.recipe.folds
            alike[name, aggregator.sample_size, learned and trial.fold].append(trial)
        else:
            alike[None if aggregator.complexity[0] < FIRST_NETWORK_FAMILY else trial].append(trial)
    counts = (min(len(own), max(slots, -(-len(own) // MAX_GROUP))) for own in alike.values())
    return [own[i::n] for own, n in zip(alike.values(), counts, strict=True) for i in range(n)]


@dataclass(eq=False)
class _Fit:
    trial: Trial
    aggregator: Aggregator[Any]
    train: Array
    """Places among the search's patients."""
    scores: dict[int, Array] = field(default_factory=dict)
    failure: str = ""

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A configuration that breaks is a result, so that the others go on."""
        try:
            yield
        except EigenslideError, OSError:
            raise
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"


class _Running(NamedTuple):
    fit: _Fit
    network: TileAggregator[Any]
    fitting: Fitting
    row_of: dict[int, int]
    """Each training patient's place among the fit's own."""


class Fitter:
    """Runs groups of trials on one thread, and keeps the summaries that they share."""

    def __init__(self, spec: SearchSpec, *, budget_bytes: float, device: str = "cpu") -> None:
        self._spec, self._device = spec, device
        self._summaries = {
            name: Summaries(each.features, budget_bytes=budget_bytes / len(spec.inputs))
            for name, each in spec.inputs.items()
        }

    def run(self, group: Sequence[Trial]) -> Iterator[Advance]:
        """No trial's result depends on which others are in its group."""
        fits = list(map(self._new_fit, group))
        with threadpool_limits(1), storage_errors():
            if fits[0].aggregator.sample_size:
                yield from self._train_together(fits)
                return
            for fit in fits:
                bags = _bags_of(fit, self._reader(fit))
                with fit.guarded():
                    fit.aggregator.fit(bags, **self._arguments(fit))
                yield Advance(1, self._validated([fit]))

    def _new_fit(self, trial: Trial) -> _Fit:
        spec = self._spec
        fit = _Fit(
            trial, spec.aggregator(trial.configuration), np.flatnonzero(spec.folds != trial.fold)
        )
        if spec.train.hospitals:
            fit.aggregator.hospitals = np.array(spec.train.hospitals)[fit.train]
        return fit

    def _arguments(self, fit: _Fit) -> dict[str, Any]:
        labels, seed = self._spec.train.targets[fit.train], self._spec.seed + fit.trial.fold
        return {"labels": labels, "seed": seed, "device": self._device}

    def _reader(self, fit: _Fit, need: Summary | None = None) -> Callable[[int], Sequence[Array]]:
        """Gives a patient's summaries."""
        name, fold = fit.trial.configuration.features, fit.trial.fold
        summaries, read = self._summaries[name], self._spec.inputs[name]
        summary = read.summary_for(need or fit.aggregator.summary)
        return lambda patient: summaries.of(summary, read.bag(patient, fold))

    def _train_together(self, fits: Sequence[_Fit]) -> Iterator[Advance]:
        """An advance for each epoch. The seed alone orders the patients and samples their tiles."""
        from eigenslide.training.aggregators.neural import SMALL_BAG_ROWS

        spec, size = self._spec, fits[0].aggregator.sample_size or 0
        name, fold = fits[0].trial.configuration.features, fits[0].trial.fold

        def sample(patient: int, *, epoch: int, size: int) -> Array:
            bag = spec.inputs[name].bag(patient, fold)
            return self._summaries[name].sample(bag, size, seed=(spec.seed, patient), turn=epoch)

        running = []
        for fit in fits:
            network = cast("TileAggregator[Any]", fit.aggregator)
            bags = _bags_of(fit, lambda patient: [sample(patient, epoch=0, size=SMALL_BAG_ROWS)])
            unusual = _bags_of(fit, self._reader(fit, network.warm_up_summary))
            with fit.guarded():
                row_of = {patient: row for row, patient in enumerate(fit.train.tolist())}
                fitting = network.start_fit(bags, unusual=unusual, **self._arguments(fit))
                running.append(_Running(fit, network, fitting, row_of))
        epoch, left, unreported = 0, float(len(fits)), list(fits)
        while unreported:
            order = np.random.default_rng([spec.seed, epoch]).permutation(len(spec.train)).tolist()
            order = [p for p in order if any(p in each.row_of for each in running)]
            for patient, tiles in read_ahead(partial(sample, epoch=epoch, size=size), order):
                for fit, network, fitting, row_of in running:
                    if patient in row_of and not fit.failure:
                        with fit.guarded():
                            fitting.show(row_of[patient], partial(network.sampled_rows, tiles))
            for each in running:
                with each.fit.guarded():
                    each.fitting.end_epoch()
            running = [each for each in running if not (each.fit.failure or each.fitting.finished)]
            going_on, epoch, before = [each.fit for each in running], epoch + 1, left
            left = sum(1 - epoch / each.network.settings.epochs for each in running)
            ended, unreported = [fit for fit in unreported if fit not in going_on], going_on
            yield Advance(before - left, self._validated(ended) if ended else {})

    def _validated(self, fits: Sequence[_Fit]) -> dict[Trial, TrialResult]:
        spec, read = self._spec, self._reader(fits[0])
        held_out = np.flatnonzero(np.isin(spec.folds, [fit.trial.fold for fit in fits])).tolist()
        for patient in held_out:
            summaries = read(patient)
            for fit in fits:
                if fit.trial.fold == spec.folds[patient] and not fit.failure:
                    with fit.guarded():
                        shape = spec.draws, spec.task.n_scores
                        fit.scores[patient] = np.broadcast_to(
                            fit.aggregator.predict(summaries), shape
                        )
        return {fit.trial: self._result(fit) for fit in fits}

    def _result(self, fit: _Fit) -> TrialResult:
        if not fit.failure:
            scores = np.array(list(fit.scores.values()), float)
            if not self._spec.task.are_scores(scores):
                return TrialResult(failure="its scores are NaN, or out of range")
            with fit.guarded():
                return TrialResult(save({**fit.aggregator.state(), OUT_OF_FOLD: scores}))
        return TrialResult(failure=fit.failure)


def _bags_of(fit: _Fit, read: Callable[[int], Sequence[Array]]) -> Lazy[Sequence[Array]]:
    patients = fit.train.tolist()
    return Lazy(len(patients), lambda row: read(patients[row]))
