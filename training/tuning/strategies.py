"""Which fits a search needs, given those that are settled.

A plan asks only for fits that no outstanding result could make needless. So the fits and the winner
are the same however many run at once, in whatever order they end, and across a kill.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from eigenslide.training.tuning.fits import Fit, Job, Ledger
from eigenslide.training.tuning.space import varied

_LEAST_AHEAD = 4
_RANDOM_STARTS = 5

LEAST_FINALISTS = 3
TRIED_PER_FINALIST = 8


class Proposals:
    """A tree-structured Parzen estimator over one aggregator's grid, learning from the first fold.

    A proposal rests on all but a fixed number of those before it, whichever have ended by then, so
    that several run at once and the sequence still depends on the seed alone.
    """

    def __init__(self, job: Job, rivals: Sequence[int], count: int, *, adaptive: bool) -> None:
        self.rivals, self._count = rivals, count
        self._chosen = list(range(count)) if count == len(rivals) else []
        if self._chosen:
            return
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        grid = [job.configurations[rival] for rival in rivals]
        axes = varied(grid, grid[0].aggregator)
        self._points = np.array([[v.index(c.settings[k]) for k, v in axes.items()] for c in grid])
        self._space: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.IntDistribution(0, len(values) - 1)
            for name, values in axes.items()
        }
        sampler = optuna.samplers.TPESampler(seed=job.seed, n_startup_trials=_RANDOM_STARTS)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._ahead = max(_LEAST_AHEAD, count // 4) if adaptive else count

    def so_far(self, ledger: Ledger) -> list[int]:
        """The configurations proposed, as far as the settled fits allow."""
        while len(self._chosen) < self._count:
            if len(self._chosen) >= self._ahead:
                oldest = self._chosen[-self._ahead]
                auroc = ledger.aurocs.get(Fit(self.rivals[oldest], 0))
                if auroc is None:
                    break
                self._tell(oldest, float(np.nan_to_num(auroc)))
            self._chosen.append(self._ask())
        return [self.rivals[place] for place in self._chosen]

    def _ask(self) -> int:
        """The untried point nearest to Optuna's, which on a grid often repeats itself."""
        from optuna.trial import TrialState

        trial = self._study.ask(self._space)
        self._study.tell(trial, state=TrialState.FAIL)
        wanted = [trial.params[name] for name in self._space]
        distances = np.abs(self._points - wanted).sum(axis=1, dtype=float)
        distances[self._chosen] = np.inf
        return int(distances.argmin())

    def _tell(self, place: int, auroc: float) -> None:
        from optuna.trial import create_trial

        params = dict(zip(self._space, self._points[place].tolist(), strict=True))
        self._study.add_trial(create_trial(params=params, distributions=self._space, value=auroc))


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
