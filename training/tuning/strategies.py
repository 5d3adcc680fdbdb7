"""Which trials a search needs, given the validation scores of those that are settled.

A strategy asks only for trials that no outstanding result could make needless. So the trials and
the winner are the same however many run at once, in whatever order they end, and across a kill.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.tuning.fits import FitCache, Trial
from eigenslide.training.tuning.space import varied
from eigenslide.training.tuning.spec import SearchSpec

_MIN_AHEAD = 4
_RANDOM_STARTS = 5

MIN_FINALISTS = 3
TRIED_PER_FINALIST = 8


class Proposals:
    """A tree-structured Parzen estimator over one aggregator's grid, learning from the first fold.

    A proposal rests on all but a fixed number of those before it, whichever have ended by then, so
    that several run at once and the sequence still depends on the seed alone.
    """

    def __init__(
        self, candidates: Sequence[Configuration], count: int, *, seed: int, adaptive: bool
    ) -> None:
        self.candidates, self._count = candidates, count
        self._chosen = list(range(count)) if count == len(candidates) else []
        if self._chosen:
            return
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        axes = varied(candidates, candidates[0].aggregator)
        self._points = np.array(
            [[v.index(c.settings[k]) for k, v in axes.items()] for c in candidates]
        )
        self._space: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.IntDistribution(0, len(values) - 1)
            for name, values in axes.items()
        }
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_STARTS)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._ahead = max(_MIN_AHEAD, count // 4) if adaptive else count

    def so_far(self, scores: Mapping[Trial, float]) -> list[Configuration]:
        """The configurations proposed, as far as the settled trials allow."""
        while len(self._chosen) < self._count:
            if len(self._chosen) >= self._ahead:
                oldest = self._chosen[-self._ahead]
                score = scores.get(Trial(self.candidates[oldest], 0))
                if score is None:
                    break
                self._tell(oldest, float(np.nan_to_num(score)))
            self._chosen.append(self._ask())
        return [self.candidates[place] for place in sorted(self._chosen)]

    def _ask(self) -> int:
        """The untried point nearest to Optuna's, which on a grid often repeats itself."""
        from optuna.trial import TrialState

        trial = self._study.ask(self._space)
        self._study.tell(trial, state=TrialState.FAIL)
        wanted = [trial.params[name] for name in self._space]
        distances = np.abs(self._points - wanted).sum(axis=1, dtype=float)
        distances[self._chosen] = np.inf
        return int(distances.argmin())

    def _tell(self, place: int, score: float) -> None:
        from optuna.trial import create_trial

        params = dict(zip(self._space, self._points[place].tolist(), strict=True))
        self._study.add_trial(create_trial(params=params, distributions=self._space, value=score))


class Strategy(Protocol):
    total: int
    """How many trials it will ask for, unless some fail."""
    screening_folds: int
    """It looks at the scores of the folds numbered below this, and at no others."""

    def needed(self, scores: Mapping[Trial, float]) -> Iterator[Trial]: ...


def strategy_of(spec: SearchSpec) -> Strategy:
    return Grid(spec) if spec.max_trials is None else Halving(spec, trials=spec.max_trials)


@dataclass(frozen=True)
class TrialQueue:
    """What a strategy still needs of an executor, which records each result in the cache."""

    strategy: Strategy
    cache: FitCache

    @property
    def remaining(self) -> int:
        return self.strategy.total - len(self.cache.scores)

    def pending(self) -> list[Trial]:
        """The needed trials that neither this run nor an earlier one has finished."""
        scores = self.cache.scores
        while True:
            unsettled = [trial for trial in self.strategy.needed(scores) if trial not in scores]
            missing = [trial for trial in unsettled if not self.cache.load(trial)]
            if len(missing) == len(unsettled):
                return missing


class Grid:
    """Every configuration on every fold."""

    screening_folds = 0

    def __init__(self, spec: SearchSpec) -> None:
        # The most complex come first, so that the last cores don't wait on a long fit.
        self._trials = [Trial(c, fold) for c in spec.space[::-1] for fold in range(spec.n_folds)]
        self.total = len(self._trials)

    def needed(self, scores: Mapping[Trial, float]) -> Iterator[Trial]:
        return iter(self._trials)


class Halving:
    """Optuna proposes, and successive halving (Jamieson and Talwalkar 2016) stops the weak early.

    The first two fifths of the folds are the rungs. Each aggregator races alone, so that one noisy
    fold can't drop the simple baselines.
    """

    def __init__(self, spec: SearchSpec, *, trials: int) -> None:
        rungs = spec.n_folds * 2 // 5
        members: dict[tuple[str, str], list[Configuration]] = {}
        for configuration in spec.space:
            members.setdefault((configuration.aggregator, configuration.features), []).append(
                configuration
            )
        self._races = []
        for place, candidates in enumerate(sorted(members.values(), key=len)):
            count = min(len(candidates), max(1, trials // (len(members) - place)))
            trials -= count
            finalists = min(count, max(MIN_FINALISTS, count // TRIED_PER_FINALIST))
            sizes = [math.ceil(s - 1e-9) for s in np.geomspace(count, finalists, rungs + 1)]
            sizes += sizes[-1:] * (spec.n_folds - len(sizes))
            self._races.append(
                (Proposals(candidates, count, seed=spec.seed, adaptive=rungs > 0), sizes)
            )
        self.total = sum(sum(sizes) for _, sizes in self._races)
        looks = any(sizes[-1] < len(proposals.candidates) for proposals, sizes in self._races)
        self.screening_folds = rungs if looks else 0

    def needed(self, scores: Mapping[Trial, float]) -> Iterator[Trial]:
        for proposals, sizes in self._races:
            alive = proposals.so_far(scores)
            for fold, size in enumerate(sizes):
                if fold and size < sizes[fold - 1]:
                    alive = _sure_to_stay(alive, scores, fold, dropped=sizes[fold - 1] - size)
                yield from (Trial(configuration, fold) for configuration in reversed(alive))


def _sure_to_stay(
    alive: list[Configuration], scores: Mapping[Trial, float], folds: int, *, dropped: int
) -> list[Configuration]:
    """Those that already lead `dropped` others on the first folds. Ties go to the earlier."""
    standings = []
    for place, configuration in enumerate(alive):
        trials = [Trial(configuration, fold) for fold in range(folds)]
        if all(trial in scores for trial in trials):
            standings.append((np.nansum([scores[trial] for trial in trials]), -place))
    return [
        alive[place] for place in sorted(-negated for _, negated in sorted(standings)[dropped:])
    ]
