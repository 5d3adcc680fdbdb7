"""Choosing a model from out-of-fold scores, and estimating how it does on new patients.

The simplest configuration that no other beats by more than noise wins. Within one aggregator this
is the one-standard-error rule (Breiman et al. 1984), with errors of paired differences. A more
complex aggregator must win by two errors: it has had several tries against the simpler one, and
one of several often leads by a single error through luck alone.

The estimate is bootstrap bias-corrected cross-validation (Tsamardinos, Greasidou and Borboudakis
2018). Each bootstrap sample of patients repeats the choice of configuration, calibration, prior and
threshold, and the patients that it left out score the result. It departs from the paper's variant
with early dropping in never scoring the folds that decided which configurations to drop.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

from eigenslide.core.arrays import Array
from eigenslide.training.evaluation.scores import Bootstrap, Metrics, reported
from eigenslide.training.tasks.base import Decision, DecisionRule, Task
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
    selection_scores: Array
    """Each configuration's main metric, out of fold and without the prior. It flatters the best."""
    estimate: Metrics
    estimate_without_prior: Metrics


def choose_and_estimate(
    task: Task,
    out_of_fold: Sequence[Array],
    aggregators: Sequence[str],
    patients: Patients,
    rule: DecisionRule,
    *,
    screening_folds: int,
    bootstrap: Bootstrap,
) -> Choice:
    """Take each configuration's (patients, draws, scores), simplest first.

    Early stopping saw the folds numbered below `screening_folds`.
    """
    samples = bootstrap.samples(patients)
    in_bag = np.stack([task.main_score(own, patients, samples) for own in out_of_fold])
    errors = paired_errors(in_bag)
    unseen = patients.folds >= screening_folds
    with_prior, without_prior = [], []
    # The products are so small that BLAS threads would mostly wait for each other.
    with threadpool_limits(1):
        for weights, scores in zip(samples, in_bag.T, strict=True):
            left_out = np.flatnonzero((weights == 0) & unseen)
            if np.isnan(scores).any() or not len(left_out):
                continue
            own, judges = out_of_fold[select(scores, errors, aggregators)], patients.take(left_out)
            final = task.fit_decision(rule, own, patients, weights).apply(own[left_out], judges)
            with_prior.append(task.measure(final, judges.once()))
            alone = final.without_prior
            without_prior.append(task.measure(alone, judges.once()) if alone else with_prior[-1])

    once = patients.once()
    scores = np.concatenate([task.main_score(own, patients, once) for own in out_of_fold])
    winner = select(scores, errors, aggregators)
    decision = task.fit_decision(rule, out_of_fold[winner], patients, once[0])
    final = decision.apply(out_of_fold[winner][unseen], patients.take(unseen))
    return Choice(
        winner=winner,
        decision=decision,
        selection_scores=scores,
        estimate=_estimate(task, with_prior, final),
        estimate_without_prior=_estimate(task, without_prior, final.image_alone),
    )


def _across_hospitals(task: Task, estimate: Metrics, predictions: Predictions) -> Metrics:
    """Widen the main metric's interval to the jackknife's over hospitals, where that is wider.

    Patients of one hospital err together. If hospitals differ in both stain and label, a bootstrap
    over patients takes the luck of a few hospitals for the evidence of many patients.
    """
    patients, name, value = predictions.patients, task.main_metric(), estimate.main
    hospitals, metric = np.unique(patients.hospitals), task.metrics[name]
    if len(hospitals) < MIN_JACKKNIFE_HOSPITALS or value is None:
        return estimate
    without = task.main_score(
        predictions.scores, patients, patients.hospitals != hospitals[:, None]
    )
    without = without[~np.isnan(without)]
    reach = ndtri(INTERVAL_PERCENTILES[1] / 100) * np.sqrt((len(without) - 1) * without.var())
    low, high = estimate.intervals[name]
    widened = np.clip([min(low, value - reach), max(high, value + reach)], metric.low, metric.high)
    intervals = estimate.intervals | {name: tuple(widened.tolist())}
    return estimate.model_copy(update={"intervals": intervals})


def _estimate(
    task: Task, measured: Sequence[dict[str, Array]], predictions: Predictions
) -> Metrics:
    samples = {name: np.array([each[name][0] for each in measured]) for name in task.metrics}
    means = {
        name: np.nan if np.isnan(values).all() else float(np.nanmean(values))
        for name, values in samples.items()
    }
    return _across_hospitals(
        task, reported(task, means, samples, predictions.patients), predictions
    )
