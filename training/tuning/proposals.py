"""Optuna's choice of which configurations to try."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from eigenslide.training.aggregators.registry import Configuration, aggregator_class
from eigenslide.training.tuning.fits import Trial
from eigenslide.training.tuning.space import varied
from eigenslide.training.tuning.spec import SearchSpec

_MIN_AHEAD = 4
_RANDOM_STARTS = 5
_ASKS_FOR_A_NEW_ONE = 50


class Proposals:
    """A tree-structured Parzen estimator over one aggregator's settings, learning from one fold.

    A proposal rests on all but a fixed number of those before it, whichever have ended by then, so
    that several run at once and the sequence still depends on the seed alone.
    """

    def __init__(
        self, spec: SearchSpec, candidates: Sequence[Configuration], count: int, *, adaptive: bool
    ) -> None:
        """In `candidates`, each range is represented by its two ends."""
        name = candidates[0].aggregator
        self.candidates, self._count, self._ranges = candidates, count, spec.ranges[name]
        self._complexity, self._fold = spec.complexity, spec.fold_order[0]
        self._chosen = list(candidates) if count == len(candidates) and not self._ranges else []
        if self._chosen:
            return
        import optuna
        from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._axes = {k: v for k, v in varied(candidates, name).items() if k not in self._ranges}
        self._space: dict[str, BaseDistribution] = {
            setting: IntDistribution(0, len(values) - 1) for setting, values in self._axes.items()
        }
        for setting, (low, high) in self._ranges.items():
            log = 0 < 10 * low <= high
            self._space[setting] = (
                IntDistribution(low, int(high), log)
                if isinstance(low, int)
                else FloatDistribution(low, high, log)
            )
        sampler = optuna.samplers.TPESampler(seed=spec.seed, n_startup_trials=_RANDOM_STARTS)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._ahead = max(_MIN_AHEAD, count // 4) if adaptive else count

    def so_far(self, scores: Mapping[Trial, float]) -> list[Configuration]:
        """The configurations proposed, from the simplest, as far as the settled trials allow."""
        while len(self._chosen) < self._count:
            if len(self._chosen) >= self._ahead:
                oldest = self._chosen[-self._ahead]
                if (score := scores.get(Trial(oldest, self._fold))) is None:
                    break
                self._tell(oldest, score)
            asked = (self._ask() for _ in range(_ASKS_FOR_A_NEW_ONE))
            new = next((each for each in asked if each not in self._chosen), None)
            self._chosen.append(new or self._ask())
        return sorted(self._chosen, key=self._complexity)

    def _ask(self) -> Configuration:
        """The untried point nearest to Optuna's, which on a grid often repeats itself."""
        from optuna.trial import TrialState

        trial = self._study.ask(self._space)
        self._study.tell(trial, state=TrialState.FAIL)

        def distance(candidate: Configuration) -> float:
            point = self._point(candidate)
            return sum(abs(point[setting] - trial.params[setting]) for setting in self._axes)

        if not self._ranges:
            return min((c for c in self.candidates if c not in self._chosen), key=distance)
        nearest, sampled = min(self.candidates, key=distance), {}
        for setting, (low, high) in self._ranges.items():
            value = trial.params[setting]
            short = value if isinstance(low, int) else float(f"{value:.3g}")
            sampled[setting] = short if low <= short <= high else value
        settings = aggregator_class(nearest.aggregator).configure(nearest.settings | sampled)
        return Configuration(
            aggregator=nearest.aggregator, settings=asdict(settings), features=nearest.features
        )

    def _point(self, configuration: Configuration) -> dict[str, Any]:
        own = configuration.settings
        places = {setting: values.index(own[setting]) for setting, values in self._axes.items()}
        return places | {setting: own[setting] for setting in self._ranges}

    def _tell(self, configuration: Configuration, score: float) -> None:
        from optuna.trial import create_trial

        point, value = self._point(configuration), float(np.nan_to_num(score, neginf=-1e9))
        self._study.add_trial(create_trial(params=point, distributions=self._space, value=value))
