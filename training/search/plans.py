"""Which fits a search needs, given those that are settled.

A plan asks only for fits that no outstanding result could make needless. So the fits and the winner
are the same however many run at once, in whatever order they end, and across a kill.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from eigenslide.training.search.fits import Fit, Job
from eigenslide.training.search.ledger import Ledger
from eigenslide.training.search.proposals import Proposals

LEAST_FINALISTS = 3
TRIED_PER_FINALIST = 8


class Plan(Protocol):
    total: int
    """How many fits it will ask for, unless some fail."""
    screening_folds: int
    """It looks at the scores of the folds numbered below this, and at no others."""

    def needed(self, ledger: Ledger) -> Iterator[Fit]: ...


def outstanding(plan: Plan, ledger: Ledger) -> list[Fit]:
    """The needed fits that neither this run nor an earlier one has finished."""
    while True:
        unsettled = [fit for fit in plan.needed(ledger) if fit not in ledger.aurocs]
        missing = [fit for fit in unsettled if not ledger.recall(fit)]
        if len(missing) == len(unsettled):
            return missing


class Grid:
    """Every configuration on every fold."""

    screening_folds = 0

    def __init__(self, job: Job) -> None:
        self.total = len(job.configurations) * job.n_folds

    def needed(self, ledger: Ledger) -> Iterator[Fit]:
        # The most complex come first, so that the last cores don't wait on a long fit.
        configurations = reversed(range(len(ledger.job.configurations)))
        return itertools.starmap(Fit, itertools.product(configurations, range(ledger.job.n_folds)))


class Halving:
    """Optuna proposes, and successive halving (Jamieson and Talwalkar 2016) stops the weak early.

    The first two fifths of the folds are the rungs. Each aggregator races alone, so that one noisy
    fold can't drop the simple baselines.
    """

    def __init__(self, job: Job, *, trials: int) -> None:
        rungs = job.n_folds * 2 // 5
        members: dict[str, list[int]] = {}
        for index, configuration in enumerate(job.configurations):
            members.setdefault(configuration.aggregator, []).append(index)
        self._races = []
        for place, rivals in enumerate(sorted(members.values(), key=len)):
            count = min(len(rivals), max(1, trials // (len(members) - place)))
            trials -= count
            finalists = min(count, max(LEAST_FINALISTS, count // TRIED_PER_FINALIST))
            sizes = [math.ceil(s - 1e-9) for s in np.geomspace(count, finalists, rungs + 1)]
            sizes += sizes[-1:] * (job.n_folds - len(sizes))
            self._races.append((Proposals(job, rivals, count, adaptive=rungs > 0), sizes))
        self.total = sum(sum(sizes) for _, sizes in self._races)
        looks = any(sizes[-1] < len(proposals.rivals) for proposals, sizes in self._races)
        self.screening_folds = rungs if looks else 0

    def needed(self, ledger: Ledger) -> Iterator[Fit]:
        for proposals, sizes in self._races:
            alive = sorted(proposals.so_far(ledger), reverse=True)
            for fold, size in enumerate(sizes):
                if fold and size < sizes[fold - 1]:
                    alive = _sure_to_stay(alive, ledger, fold, dropped=sizes[fold - 1] - size)
                yield from (Fit(configuration, fold) for configuration in alive)


def _sure_to_stay(alive: list[int], ledger: Ledger, folds: int, *, dropped: int) -> list[int]:
    """Those that already lead `dropped` others on the first folds. Ties go to the simpler."""
    standings = []
    for configuration in alive:
        fits = [Fit(configuration, fold) for fold in range(folds)]
        if all(fit in ledger.aurocs for fit in fits):
            standings.append((np.nansum([ledger.aurocs[fit] for fit in fits]), -configuration))
    return [-negated for _, negated in sorted(standings)[dropped:]]
