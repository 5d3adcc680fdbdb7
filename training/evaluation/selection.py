"""Choosing a model from out-of-fold scores, and estimating how it does on new patients.

The simplest configuration that no other beats by more than noise wins. Within one aggregator this
is the one-standard-error rule (Breiman et al. 1984), with errors of paired differences. A more
complex aggregator must win by two errors: it has had several tries against the simpler one, and
one of several often leads by a single error through luck alone.

The estimate is bootstrap bias-corrected cross-validation (Tsamardinos, Greasidou and Borboudakis
2018). Each bootstrap sample of patients repeats the choice of configuration, calibration, prior and
threshold, and the patients that it left out score the result.
A configuration that survived early stopping owes that partly to its luck on the first folds, which
the paper's variant with dropping ignores. So on each such fold, a sample scores the configuration
that it would itself have led with, among all of the winner's race that were fitted on that fold.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

from eigenslide.core.arrays import Array
from eigenslide.training.evaluation.scores import (
    Bootstrap,
    Estimate,
    Metrics,
    paired_estimate,
    reported,
)
from eigenslide.training.tasks.base import Decision, Task
from eigenslide.training.tasks.metrics import INTERVAL_PERCENTILES
from eigenslide.training.tasks.predictions import Patients, Predictions

ERRORS_WITHIN_AGGREGATOR = 1
ERRORS_ACROSS_AGGREGATORS = 2
_ROUNDING = 1e-9

MIN_JACKKNIFE_HOSPITALS = 3


def paired_errors(scores: Array) -> Array:
    """The standard error of each difference, from (configurations, bootstrap samples) scores."""
    complete = scores[:, ~np.isnan(scores).any(axis=0)]
    return np.stack([np.std(complete - row, axis=1) for row in complete])


def select(scores: Array, errors: Array, aggregators: Sequence[str]) -> int:
    """The winner's place among configurations that are listed from the simplest."""
    names = np.array(aggregators)
    finalists = [
        _simplest_unbeaten(np.flatnonzero(names == name), scores, ERRORS_WITHIN_AGGREGATOR * errors)
        for name in set(aggregators)
    ]
    return _simplest_unbeaten(np.sort(finalists), scores, ERRORS_ACROSS_AGGREGATORS * errors)


def _simplest_unbeaten(rivals: Array, scores: Array, margins: Array) -> int:
    best = rivals[np.argmax(scores[rivals])]
    return int(
        rivals[np.argmax(scores[best] - scores[rivals] <= margins[best, rivals] + _ROUNDING)]
    )


@dataclass(frozen=True)
class Choice:
    winner: int
    decision: Decision
    selection_scores: dict[int, float]
    """Each complete configuration's main metric, without the prior. It flatters the best."""
    estimates: list[Metrics]
    """For each of the predictions' parts."""
    gain: Estimate | None


def choose_and_estimate(
    task: Task,
    out_of_fold: Sequence[Array],
    races: Sequence[tuple[str, str]],
    patients: Patients,
    fit_decision: Callable[[Array, Patients, Array], Decision],
    *,
    bootstrap: Bootstrap,
) -> Choice:
    """Take each configuration's (patients, draws, scores), simplest first.

    Folds that one wasn't fitted on are NaN. A race is an aggregator and a feature set.
    """
    samples = bootstrap.samples(patients)
    complete = [place for place, own in enumerate(out_of_fold) if not np.isnan(own).any()]
    aggregators = [races[place][0] for place in complete]
    in_bag = np.stack([task.main_score(out_of_fold[c], patients, samples) for c in complete])
    errors = paired_errors(in_bag)

    @cache
    def leaders(race: tuple[str, str]) -> list[tuple[Array, Array]]:
        members = [place for place, own in enumerate(races) if own == race]
        return list(_leaders(task, out_of_fold, members, patients, samples))

    @cache
    def decided_elsewhere(chosen: int) -> list[Decision]:
        others = 1 - patients.by_fold()
        return [fit_decision(out_of_fold[chosen], patients, weights) for weights in others]

    measured, apart = [], _needs_other_hospitals(patients)
    # The products are so small that BLAS threads would mostly wait for each other.
    with threadpool_limits(1):
        for sample, (weights, scores) in enumerate(zip(samples, in_bag.T, strict=True)):
            left_out = np.flatnonzero(weights == 0)
            if np.isnan(scores).any() or not len(left_out):
                continue
            chosen = complete[select(scores, errors, aggregators)]
            own, judges = out_of_fold[chosen].copy(), patients.take(left_out)
            for rows, places in leaders(races[chosen]):
                own[rows] = out_of_fold[places[sample]][rows]
            if apart:
                folds = np.searchsorted(np.unique(patients.folds), judges.folds)
                parts = _by_fold(decided_elsewhere(chosen), folds, own[left_out], judges)
            else:
                parts = fit_decision(own, patients, weights).apply(own[left_out], judges).parts()
            measured.append([task.measure(part, judges.once()) for part in parts])

    once = patients.once()
    scores = np.concatenate([task.main_score(out_of_fold[c], patients, once) for c in complete])
    winner = complete[select(scores, errors, aggregators)]
    decision = fit_decision(out_of_fold[winner], patients, once[0])
    final = decision.apply(out_of_fold[winner], patients)
    # A sample that kept no prior has one part, which is then the image alone too.
    by_part = [
        {
            name: np.array([own[min(part, len(own) - 1)][name][0] for own in measured])
            for name in task.metrics
        }
        for part in range(len(final.parts()))
    ]
    without = [_without_each_hospital(task, part) for part in final.parts()]
    estimates = [
        _estimate(task, *each, final.patients) for each in zip(by_part, without, strict=True)
    ]
    gain = None
    if final.covariates_only:
        gains = by_part[0][task.main_metric()] - by_part[2][task.main_metric()]
        if gain := paired_estimate(task, _mean(gains), gains, final.patients):
            gain = Estimate(
                value=gain.value,
                interval=_widened(gain.value, gain.interval, without[0] - without[2]),
            )
    return Choice(
        winner, decision, dict(zip(complete, scores.tolist(), strict=True)), estimates, gain
    )


def _needs_other_hospitals(patients: Patients) -> bool:
    """Whether folds go by hospital, and a clinical column could give a hospital's labels away.

    A column such as the scanner would, if it were fitted on patients of the judged hospital.
    """
    has_clinical = patients.covariates.shape[1] or len(patients.clinical_values) > 1
    pairs = set(zip(patients.hospitals, patients.folds.tolist(), strict=True))
    return bool(
        has_clinical and np.ptp(patients.folds) and len(pairs) == len({*patients.hospitals})
    )


def _by_fold(
    decisions: Sequence[Decision], folds: Array, scores: Array, patients: Patients
) -> list[Predictions]:
    """The parts of predictions in which each patient gets the decision of their own fold."""
    each = [decision.apply(scores, patients).parts() for decision in decisions]
    rows, parts = np.arange(len(patients)), []
    for place in range(max(map(len, each))):
        own = [found[min(place, len(found) - 1)] for found in each]
        final, calls = np.array([p.scores for p in own]), np.array([p.calls for p in own])
        parts.append(Predictions(patients, final[folds, rows], calls[folds, rows]))
    return parts


def _leaders(
    task: Task,
    out_of_fold: Sequence[Array],
    members: Sequence[int],
    patients: Patients,
    samples: Array,
) -> Iterator[tuple[Array, Array]]:
    """For each fold after which some were stopped: its patients, and each sample's best so far."""
    fitted = np.array([~np.isnan(out_of_fold[place][:, 0, 0]) for place in members])
    for rows in patients.by_fold() > 0:
        alive = fitted[:, rows].all(axis=1)
        if not (seen := fitted[alive].all(axis=0)).all():
            own, places = patients.take(np.flatnonzero(seen)), np.array(members)[alive]
            so_far = [task.main_score(out_of_fold[p][seen], own, samples[:, seen]) for p in places]
            yield rows, places[np.nan_to_num(so_far).argmax(axis=0)]


def _without_each_hospital(task: Task, predictions: Predictions) -> Array:
    patients = predictions.patients
    if len(hospitals := np.unique(patients.hospitals)) < MIN_JACKKNIFE_HOSPITALS:
        return np.zeros(1)
    return task.main_score(predictions.scores, patients, patients.hospitals != hospitals[:, None])


def _widened(
    value: float, interval: tuple[float, float] | None, without: Array
) -> tuple[float, float]:
    """An interval, or the jackknife's over hospitals where that is wider.

    Patients of one hospital err together. If hospitals differ in both stain and label, a bootstrap
    over patients takes the luck of a few hospitals for the evidence of many patients.
    """
    reach, (low, high) = jackknife_reach(without), interval or (value, value)
    return min(low, value - reach), max(high, value + reach)


def jackknife_reach(without: Array) -> float:
    """Half the 95% interval's width, from a statistic's value without each group of patients."""
    without = without[~np.isnan(without)]
    variance = (len(without) - 1) * without.var() if len(without) else 0
    return float(ndtri(INTERVAL_PERCENTILES[1] / 100) * np.sqrt(variance))


def _estimate(
    task: Task, samples: Mapping[str, Array], without: Array, patients: Patients
) -> Metrics:
    estimate = reported(
        task, {name: _mean(each) for name, each in samples.items()}, samples, patients
    )
    name, metric = task.main_metric(), task.metrics[task.main_metric()]
    if estimate.main is None:
        return estimate
    widened = np.clip(
        _widened(estimate.main, estimate.intervals[name], without), metric.low, metric.high
    )
    return estimate.model_copy(
        update={"intervals": estimate.intervals | {name: tuple(widened.tolist())}}
    )


def _mean(values: Array) -> float:
    return np.nan if np.isnan(values).all() else float(np.nanmean(values))
