"""Choosing a model from out-of-fold scores, and estimating how it does on new patients.

Within one aggregator this is the one-standard-error rule (Breiman et al. 1984), with errors of
paired differences. A more complex aggregator must win by two errors: it has had several tries
against the simpler one, and one of several often leads by a single error through luck alone.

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
from eigenslide.training.evaluation.scores import (
    INTERVAL_PERCENTILES,
    METRICS,
    Metrics,
    reported,
    resamples,
)
from eigenslide.training.tasks.decision import Decision, DecisionRule
from eigenslide.training.tasks.metrics import Calls, Patients, discrimination, measure

ERRORS_WITHIN_AGGREGATOR = 1
ERRORS_ACROSS_AGGREGATORS = 2
_ROUNDING = 1e-9

MIN_JACKKNIFE_HOSPITALS = 3


def paired_errors(aurocs: Array) -> Array:
    """The standard error of each difference, from (configurations, bootstrap samples) AUROCs."""
    complete = aurocs[:, ~np.isnan(aurocs).any(axis=0)]
    return np.stack([np.std(complete - row, axis=1) for row in complete])


def select(aurocs: Array, errors: Array, aggregators: Sequence[str]) -> int:
    """The winner's place among configurations that are listed from the simplest."""
    names = np.array(aggregators)
    finalists = [
        _simplest_unbeaten(np.flatnonzero(names == name), aurocs, ERRORS_WITHIN_AGGREGATOR * errors)
        for name in set(aggregators)
    ]
    return _simplest_unbeaten(np.sort(finalists), aurocs, ERRORS_ACROSS_AGGREGATORS * errors)


def _simplest_unbeaten(rivals: Array, aurocs: Array, margins: Array) -> int:
    best = rivals[np.argmax(aurocs[rivals])]
    return int(
        rivals[np.argmax(aurocs[best] - aurocs[rivals] <= margins[best, rivals] + _ROUNDING)]
    )


@dataclass(frozen=True)
class Choice:
    winner: int
    decision: Decision
    selection_aurocs: Array
    """Each configuration's out-of-fold AUROC without the prior. The winner's is optimistic."""
    estimate: Metrics
    estimate_without_prior: Metrics


def choose_and_estimate(
    out_of_fold: Sequence[Array],
    aggregators: Sequence[str],
    patients: Patients,
    rule: DecisionRule,
    *,
    screening_folds: int,
    bootstraps: int,
    seed: int,
) -> Choice:
    """Take each configuration's (patients, draws, classes) probabilities, simplest first.

    Early stopping saw the folds numbered below `screening_folds`.
    """
    samples = resamples(len(patients), bootstraps, seed)
    in_bag = np.stack([discrimination(own, patients, samples) for own in out_of_fold])
    errors = paired_errors(in_bag)
    unseen = patients.folds >= screening_folds

    with_prior, without_prior = [], []
    # The products are so small that BLAS threads would mostly wait for each other.
    with threadpool_limits(1):
        for weights, aurocs in zip(samples, in_bag.T, strict=True):
            left_out = np.flatnonzero((weights == 0) & unseen)
            if np.isnan(aurocs).any() or not len(left_out):
                continue
            own = out_of_fold[select(aurocs, errors, aggregators)]
            judges, once = patients.take(left_out), np.ones((1, len(left_out)))
            decision = rule.fit(own, patients, weights)
            final, image = decision.apply(own[left_out], judges)
            with_prior.append(measure(final, judges, once))
            without_prior.append(measure(image, judges, once) if decision.prior else with_prior[-1])

    aurocs = np.concatenate([discrimination(own, patients) for own in out_of_fold])
    winner = select(aurocs, errors, aggregators)
    decision = rule.fit(out_of_fold[winner], patients, np.ones(len(patients)))
    judges = patients.take(unseen)
    final, image = decision.apply(out_of_fold[winner][unseen], judges)
    return Choice(
        winner=winner,
        decision=decision,
        selection_aurocs=aurocs,
        estimate=_across_hospitals(_averaged(with_prior, judges), final, judges),
        estimate_without_prior=_across_hospitals(_averaged(without_prior, judges), image, judges),
    )


def _across_hospitals(estimate: Metrics, calls: Calls, patients: Patients) -> Metrics:
    """Widen the AUROC's interval to the jackknife's over hospitals, where that is wider.

    Patients of one hospital err together. If hospitals differ in both stain and label, a bootstrap
    over patients takes the luck of a few hospitals for the evidence of many patients.
    """
    names = np.unique(patients.hospitals)
    if len(names) < MIN_JACKKNIFE_HOSPITALS or estimate.auroc is None:
        return estimate
    without = discrimination(calls.probabilities, patients, patients.hospitals != names[:, None])
    without = without[~np.isnan(without)]
    reach = ndtri(INTERVAL_PERCENTILES[1] / 100) * np.sqrt((len(without) - 1) * without.var())
    low, high = estimate.intervals["auroc"]
    widened = max(min(low, estimate.auroc - reach), 0), min(max(high, estimate.auroc + reach), 1)
    intervals = estimate.intervals | {"auroc": (float(widened[0]), float(widened[1]))}
    return estimate.model_copy(update={"intervals": intervals})


def _averaged(measured: Sequence[dict[str, Array]], patients: Patients) -> Metrics:
    samples = {name: np.array([each[name][0] for each in measured]) for name in METRICS}
    means = {
        name: np.nan if np.isnan(values).all() else float(np.nanmean(values))
        for name, values in samples.items()
    }
    return reported(means, samples, patients)
