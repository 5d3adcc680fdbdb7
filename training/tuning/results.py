"""What a search found, and what `tune` and `evaluate` give back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import ConfigDict

from eigenslide.core.arrays import Array
from eigenslide.core.settings import Frozen
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.evaluation.scores import Scores
from eigenslide.training.model.held_out import HeldOut
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.tasks.predictions import Predictions
from eigenslide.training.tuning.spec import SearchInput, SearchSpec


class LeaderboardRow(Frozen):
    """One configuration. Two more fields are named for the task's main metric.

    For classes they are `fold_aurocs` and `selection_auroc`. The second is out of fold, without the
    prior and None unless the row is complete. It flatters whichever row is chosen.
    """

    model_config = ConfigDict(extra="allow")

    features: str
    aggregator: str
    settings: dict[str, Any]
    searched: tuple[str, ...]
    """The settings that the search varied, and "features" if it had several sets."""
    state: Literal["complete", "stopped early", "failed", "running"]
    reason: str = ""
    metric: str

    @property
    def label(self) -> str:
        values = {"features": self.features, **self.settings}
        return " ".join([self.aggregator, *(f"{k}={values[k]}" for k in self.searched)])

    @property
    def configuration(self) -> Configuration:
        return Configuration(
            aggregator=self.aggregator, settings=self.settings, features=self.features
        )

    @property
    def fold_scores(self) -> list[float | None]:
        return list(getattr(self, f"fold_{self.metric}s"))

    @property
    def selection_score(self) -> float | None:
        score: float | None = getattr(self, f"selection_{self.metric}")
        return score


class Winner(LeaderboardRow):
    prior: str | None
    threshold: float | None


class SearchSummary(Frozen):
    task: str
    winner: Winner
    cv: Scores
    """The estimate for new patients, corrected for the search. Not the selection score."""
    test: Scores | None = None
    classes: dict[str, int]
    """Patients of each class outside the test split. Of two, the second is the positive one."""
    leaderboard: list[LeaderboardRow]
    fits_run: int
    fits_reused: int
    excluded: dict[str, str]
    notes: list[str]

    @property
    def trained_on(self) -> str:
        kinds = ", ".join(f"{count:,} {name}" for name, count in self.classes.items())
        return kinds or f"{self.cv.patients:,} patients"


@dataclass(frozen=True)
class SearchResult:
    """All that the registry and the report read."""

    spec: SearchSpec
    summary: SearchSummary
    model: TrainedModel
    out_of_fold: Predictions
    candidates: Mapping[Configuration, Array]
    """The aggregator's own out-of-fold scores, NaN on folds that it was stopped before."""
    test: HeldOut | None = None

    @property
    def input(self) -> SearchInput:
        """The winner's."""
        return self.spec.inputs[self.summary.winner.features]

    def with_test(self, test: HeldOut, notes: Sequence[str]) -> Self:
        summary = self.summary.model_copy(update={"test": test.scores, "notes": list(notes)})
        return replace(self, summary=summary, test=test)


class TuneReport(SearchSummary):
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
