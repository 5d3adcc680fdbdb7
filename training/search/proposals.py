"""Optuna's choice of which configurations to try, when there are more than the trials allowed."""

from collections.abc import Sequence

import numpy as np

from eigenslide.training.search.fits import Fit, Job
from eigenslide.training.search.ledger import Ledger
from eigenslide.training.search.space import varied

_LEAST_AHEAD = 4
_RANDOM_STARTS = 5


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
