"""Choosing a model from out-of-fold scores, and estimating how it does on new patients.

The estimate is bootstrap bias-corrected cross-validation (Tsamardinos, Greasidou and Borboudakis
2018). Each bootstrap sample of patients repeats the choice of configuration, calibration, prior and
threshold, and the patients that it left out score the result. It departs from the paper's variant
with early dropping in never scoring the folds that decided which configurations to drop.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.evaluation.decision import Decision, DecisionRule
from eigenslide.training.evaluation.metrics import Patients, discrimination, measure
from eigenslide.training.evaluation.scores import METRICS, Metrics, reported, resamples
from eigenslide.training.evaluation.selection import paired_errors, select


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
    return Choice(
        winner=winner,
        decision=rule.fit(out_of_fold[winner], patients, np.ones(len(patients))),
        selection_aurocs=aurocs,
        estimate=_averaged(with_prior, patients.take(unseen)),
        estimate_without_prior=_averaged(without_prior, patients.take(unseen)),
    )


def _averaged(measured: Sequence[dict[str, Array]], patients: Patients) -> Metrics:
    samples = {name: np.array([each[name][0] for each in measured]) for name in METRICS}
    means = {
        name: np.nan if np.isnan(values).all() else float(np.nanmean(values))
        for name, values in samples.items()
    }
    return reported(means, samples, patients)
