"""Which trials a search needs, given the validation scores of those that are settled.

A strategy asks only for trials that no outstanding result could make needless. So the trials and
the winner are the same however many run at once, in whatever order they end, and across a kill.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from eigenslide.core.progress import Meter
from eigenslide.training.aggregators.base import FIRST_NETWORK_FAMILY
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.tuning.fits import FitCache, Trial, TrialResult
from eigenslide.training.tuning.proposals import Proposals
from eigenslide.training.tuning.spec import SearchSpec

MIN_FINALISTS = 3
TRIED_PER_FINALIST = 8

Scores = Mapping[Trial, float]


class Strategy(Protocol):
    planned: Mapping[Configuration, float]
    """How many fits each configuration of the space can expect at the most."""

    def total(self, scores: Scores) -> int:
        """How many trials it will have asked for in the end, as far as is known."""

    def needed(self, scores: Scores) -> Iterator[Trial]: ...


def strategy_of(spec: SearchSpec) -> Strategy:
    return Grid(spec) if spec.strategy == "grid" else Halving(spec)


@dataclass(frozen=True)
class TrialQueue:
    """What a strategy still needs of an executor."""

    strategy: Strategy
    cache: FitCache

    @property
    def remaining(self) -> int:
        return max(0, self.strategy.total(self.cache.scores) - len(self.cache.scores))

    def pending(self) -> list[Trial]:
        """The needed trials that neither this run nor an earlier one has finished."""
        scores = self.cache.scores
        while True:
            needed = dict.fromkeys(self.strategy.needed(scores))
            unsettled = [trial for trial in needed if trial not in scores]
            missing = [trial for trial in unsettled if not self.cache.load(trial)]
            if len(missing) == len(unsettled):
                return missing

    def record(self, fits: float, results: Mapping[Trial, TrialResult], meter: Meter) -> None:
        for trial, result in results.items():
            self.cache.record(trial, result)
        if results and (best := self.cache.best_so_far()) is not None:
            meter.note = f"best {self.cache.spec.task.main_title()} so far {best:.2f}"
        meter.advance(fits, total=self.cache.fitted + self.remaining)


class Grid:
    """Every configuration on every fold."""

    def __init__(self, spec: SearchSpec) -> None:
        # The most complex come first, so that the last cores don't wait on a long fit.
        self._trials = [Trial(c, fold) for c in spec.space[::-1] for fold in range(spec.n_folds)]
        self.planned: Mapping[Configuration, float] = dict.fromkeys(spec.space, spec.n_folds)

    def total(self, scores: Scores) -> int:
        return len(self._trials)

    def needed(self, scores: Scores) -> Iterator[Trial]:
        return iter(self._trials)


class _Race(NamedTuple):
    """Among one aggregator's configurations on one feature set."""

    proposals: Proposals
    sizes: list[int]
    """How many are fitted on each fold."""
    is_network: bool


class Halving:
    """Successive halving (Jamieson and Talwalkar 2016), with two fifths of the folds as its rungs.

    Each aggregator races alone, so that one noisy fold can't drop the simple baselines. Without
    Optuna, classical configurations cost too little to drop.
    """

    def __init__(self, spec: SearchSpec) -> None:
        self._rungs, self._drops_networks = spec.n_folds * 2 // 5, spec.drops_trailing_networks
        self._folds = spec.fold_order
        members: dict[object, list[Configuration]] = defaultdict(list)
        for configuration in spec.space:
            members[configuration.race].append(configuration)
        planned: dict[Configuration, float] = {}
        self._races: list[_Race] = []
        trials = spec.max_trials

        def choices(candidates: Sequence[Configuration]) -> float:
            ranges = spec.ranges[candidates[0].aggregator].values()
            return len(candidates) * math.prod(each.size / 2 for each in ranges)

        for place, candidates in enumerate(sorted(members.values(), key=choices)):
            is_network = spec.aggregator(candidates[0]).complexity[0] >= FIRST_NETWORK_FAMILY
            if spec.strategy == "optuna":
                count = int(min(choices(candidates), max(1, trials // (len(members) - place))))
                trials -= count
                finalists = min(count, max(MIN_FINALISTS, count // TRIED_PER_FINALIST))
            else:
                count = len(candidates)
                finalists = max(1, count // TRIED_PER_FINALIST) if is_network else count
            sizes = [math.ceil(s - 1e-9) for s in np.geomspace(count, finalists, self._rungs + 1)]
            sizes += sizes[-1:] * (spec.n_folds - len(sizes))
            proposals = Proposals(spec, candidates, count, adaptive=self._rungs > 0)
            self._races.append(_Race(proposals, sizes, is_network))
            planned |= dict.fromkeys(candidates, sum(sizes) / len(candidates))
        self.planned: Mapping[Configuration, float] = planned

    def total(self, scores: Scores) -> int:
        total = 0
        for race in self._races:
            *_, finalists = self._entrants(race, scores)
            is_out = bool(finalists) and self._beats_classical(finalists, scores) is False
            total += sum(race.sizes[: self._rungs if race.is_network and is_out else None])
        return total

    def needed(self, scores: Scores) -> Iterator[Trial]:
        for race in self._races:
            for rung, alive in enumerate(self._entrants(race, scores)):
                if race.is_network and rung >= self._rungs:
                    alive = [each for each in alive if self._beats_classical([each], scores)]
                yield from (Trial(each, self._folds[rung]) for each in reversed(alive))
            if len(alive) == race.sizes[-1] and all(self._failed(each, scores) for each in alive):
                for reserve in race.proposals.so_far(scores):
                    yield from (Trial(reserve, fold) for fold in self._folds)
                    if not self._failed(reserve, scores):
                        break

    def _failed(self, configuration: Configuration, scores: Scores) -> bool:
        return any(scores.get(Trial(configuration, fold)) == -math.inf for fold in self._folds)

    def _entrants(self, race: _Race, scores: Scores) -> Iterator[list[Configuration]]:
        """For each fold in turn, those that are sure to reach it within their race."""
        alive = race.proposals.so_far(scores)
        for rung, size in enumerate(race.sizes):
            if rung and (dropped := race.sizes[rung - 1] - size):
                # Ties go to the earlier.
                standings = [
                    (standing, -place)
                    for place, each in enumerate(alive)
                    if (standing := self._standing(each, scores, rung)) is not None
                ]
                alive = [alive[p] for p in sorted(-p for _, p in sorted(standings)[dropped:])]
            yield alive

    def _beats_classical(self, networks: Sequence[Configuration], scores: Scores) -> bool | None:
        """Whether one leads on the rungs, or None if it is too early to say.

        To win, a network must end two standard errors ahead. One that isn't ahead at all by now
        hardly can, so the default search spends no more on it.
        """
        rivals = [c for r in self._races if not r.is_network for c in r.proposals.candidates]
        if not (self._drops_networks and self._rungs and rivals):
            return True
        own, theirs = (
            np.array([self._standing(each, scores, self._rungs) for each in group], float)
            for group in (networks, rivals)
        )
        return None if np.isnan([*own, *theirs]).any() else bool(own.max() > theirs.max())

    def _standing(self, configuration: Configuration, scores: Scores, rungs: int) -> float | None:
        """The sum of its scores on the first rungs, once all of those are settled."""
        own = [scores.get(Trial(configuration, fold)) for fold in self._folds[:rungs]]
        return None if None in own else sum(s for s in own if s is not None and not math.isnan(s))
