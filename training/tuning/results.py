"""What `tune` and `evaluate` give back."""

from typing import Any, Literal, NamedTuple

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.settings import Frozen
from eigenslide.training.evaluation.scores import Scores


class Trial(Frozen):
    """One configuration's row on the leaderboard."""

    aggregator: str
    settings: dict[str, Any]
    searched: tuple[str, ...]
    """The settings that the search varied."""
    state: Literal["complete", "stopped early", "failed"]
    reason: str = ""
    fold_aurocs: list[float | None]
    selection_auroc: float | None
    """Out of fold and without the prior, for complete trials. It flatters whichever is chosen."""

    @property
    def label(self) -> str:
        return " ".join([self.aggregator, *(f"{k}={self.settings[k]}" for k in self.searched)])


class Winner(Trial):
    prior: str | None
    threshold: float | None


class Findings(Frozen):
    """What a search found."""

    winner: Winner
    cv: Scores
    """The estimate for new patients, corrected for the search. Not the selection score."""
    test: Scores | None
    classes: dict[str, int]
    """Patients of each class outside the test split. Of two, the second is the positive one."""
    leaderboard: list[Trial]
    fits_run: int
    fits_reused: int
    excluded: dict[str, str]
    notes: list[str]


class TuneReport(Findings):
    model_uri: str
    model: str
    version: int
    alias: str
    run_id: str
    report: str | None
    """The HTML report's file. MLflow's run has a copy."""


class Evaluation(Scores):
    model: str
    version: int | None
    threshold: float | None
    classes: dict[str, int]
    excluded: dict[str, str]
    notes: list[str]


class Sheet(NamedTuple):
    """A table to be written as CSV."""

    columns: list[str]
    rows: list[list[object]]

    def column(self, name: str) -> Array:
        place = self.columns.index(name)
        return np.array([row[place] for row in self.rows])
