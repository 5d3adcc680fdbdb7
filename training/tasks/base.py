"""What a task is. Reading, fitting, judging and showing all ask it what labels and scores mean.

A patient's *label* is what the table says, and the *target* is that label as numbers. A network
gives *outputs*, which become the aggregator's *scores*, such as class probabilities. A `Decision`
turns those into the model's `Predictions`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Frozen
from eigenslide.core.tables import Table
from eigenslide.training.cohorts.patients import PatientTable, read_numbers
from eigenslide.training.cohorts.settings import TargetSettings
from eigenslide.training.cohorts.spellings import value_key
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.linear import LinearFit, fit_linear
from eigenslide.training.tasks.metrics import Difference, Metric, bootstrap_test
from eigenslide.training.tasks.predictions import Patients, Predictions
from eigenslide.training.tasks.priors import Prior

_EXAMPLES = 2


class Strata(NamedTuple):
    """Groups of patients with like targets. Folds and matched bag sizes are balanced over them."""

    codes: Array
    names: tuple[str, ...]
    noun: str = "outcome group"
    """What a message calls one of them."""

    def counts(self, rows: Array | slice = slice(None)) -> Array:
        return np.bincount(self.codes[rows], minlength=len(self.names))


def quantile_strata(values: Array, count: int) -> Strata:
    """Up to `count` groups of about one size, from the lowest values. Ties stay together."""
    ranks = sum(np.searchsorted(np.sort(values), values, side) for side in ("left", "right"))
    codes = np.unique(ranks * count // (2 * len(values)), return_inverse=True)[1]
    spans = (values[codes == code] for code in range(codes.max() + 1))
    return Strata(codes, tuple(f"{own.min():.4g} to {own.max():.4g}" for own in spans))


class Labels(NamedTuple):
    task: Task
    by_patient: dict[str, Any]
    notes: list[str]
    excluded: Mapping[str, str] = {}
    """Why a patient has no label, where the target's own cell doesn't show it."""


class Chart(NamedTuple):
    """Lines for a report, by name, each as its x and y."""

    caption: str
    x: str
    y: str
    lines: Mapping[str, tuple[Array, Array]]
    style: Literal["line", "steps", "marked line", "points"] = "line"
    diagonal: bool = False
    unit_square: bool = False
    log: bool = False
    below: Mapping[float, Sequence[int]] = {}
    """Under each of these ticks, a number for each line."""


class Example(NamedTuple):
    """A patient whose top tiles a report may show."""

    row: int
    score_index: int
    sentence: str


class Decision(Frozen):
    """Everything that a model does after its aggregator. This one does nothing."""

    prior: Prior | None = None
    threshold: float | None = None

    def apply(self, scores: Array, patients: Patients) -> Predictions:
        """From the aggregator's (patients, draws, scores)."""
        return Predictions.of(patients, scores)

    def details(self, scores: Array, horizons: Sequence[float]) -> dict[str, Any]:
        """What else an answer says, from one patient's final scores."""
        if horizons:
            raise InputError("only a survival model takes a horizon; leave it out")
        return {}


@dataclass(frozen=True)
class DecisionRule:
    """What the user allows a `Decision` to be."""

    priors: tuple[Prior | None, ...] = (None,)
    """Those to choose from. The first stays unless another is clearly better."""
    threshold: float | None = None
    """A fixed threshold. It is meant for the aggregator's own scale, so nothing is calibrated."""
    sensitivity: float | None = None


class Task(Frozen):
    """What is predicted. Its fields are saved with the model.

    The defaults suit a label that is one number, and a score that rises with it.
    """

    name: ClassVar[str]
    metrics: ClassVar[Mapping[str, Metric]]
    """The first is the main one. It ranks configurations, so higher must be better."""
    chance: ClassVar[float]
    """The main metric of a model that knows nothing."""
    hospital_metrics: ClassVar[tuple[str, ...]] = ()
    leaderboard_metrics: ClassVar[tuple[str, ...]] = ()
    """What those two tables show beside the main metric."""
    answer_fields: ClassVar[Mapping[str, type]] = {"prediction": float}
    """The columns that `answer` fills."""
    patients_per_step: ClassVar[int] = 1
    """How many patients `loss` must see together."""
    decision_class: ClassVar[type[Decision]] = Decision

    @classmethod
    def main_metric(cls) -> str:
        return next(iter(cls.metrics))

    @classmethod
    def main_title(cls) -> str:
        return cls.metrics[cls.main_metric()].title

    # Labels

    @classmethod
    def suits(cls, table: PatientTable, settings: TargetSettings) -> bool:
        """Whether to read the target so, when the user names no task."""
        return False

    @classmethod
    def read_labels(cls, table: PatientTable, settings: TargetSettings) -> Labels:
        refuse_options(settings, ("positive", "negative", "relabel", "event_column"), cls.name)
        return Labels(cls(), read_numbers(table, settings.target), [])

    def for_labels(
        self, labels: Sequence[Any], training: Sequence[Any], target: str
    ) -> tuple[Self, list[str]]:
        """The task once the patients are settled. Only `training` labels may shape it."""
        return self, []

    def targets(self, labels: Sequence[Any]) -> Array:
        return np.array(labels, float)

    def labels(self, targets: Array) -> dict[str, list[Any]]:
        """Targets as the columns of a file."""
        return {"label": targets.tolist()}

    def adopt(self, other: Self, targets: Array, settings: TargetSettings) -> Array:
        """The targets of another cohort, in the terms of this task's model."""
        return targets

    def strata(self, targets: Array, count: int | None = None) -> Strata:
        """About `count` groups where the labels allow a choice, or else those for folds."""
        return quantile_strata(targets, count or 3)

    def counts(self, targets: Array) -> dict[str, int]:
        """The patients of each kind, where the labels have kinds."""
        return {}

    # Fitting

    @property
    def n_outputs(self) -> int:
        return 1

    @property
    def score_names(self) -> tuple[str, ...]:
        """Empty where there is one score."""
        return ()

    @property
    def n_scores(self) -> int:
        return len(self.score_names) or 1

    def weights(self, targets: Array) -> Array:
        """How much each training patient counts. The average is 1."""
        return np.ones(len(targets))

    def ideal_scores(self, targets: Array) -> Array:
        """What a perfect model would give, (patients, scores)."""
        return targets[:, None]

    def loss_targets(self, targets: Array, *, smoothing: float = 0) -> Array:
        """The training patients' targets as `loss` takes them, a row for each."""
        return self.ideal_scores(targets)

    @abstractmethod
    def loss(self, outputs: Array, targets: Array, weights: Array) -> tuple[float, Array]:
        """The weighted sum over some patients, and its gradient by their (patients, outputs)."""

    def scores(self, outputs: Array) -> Array:
        """From (..., outputs) to (..., scores)."""
        return outputs.astype(np.float64)

    def are_scores(self, values: Array) -> bool:
        return bool(np.isfinite(values).all())

    def contrast(self, score_index: int) -> Array:
        """The weights on the outputs that raise one score."""
        return np.ones(1)

    def outputs(self, scores: Array) -> Array:
        """The inverse of `scores`."""
        return scores

    def for_each_score(self, outputs: Array) -> Array:
        """Outputs, on the last axis, as one for each score."""
        return outputs

    def fit_on_scores(
        self,
        scores: Array,
        patients: Patients,
        weights: Array,
        *,
        min_spread: float = 0,
        penalty: float | None = None,
    ) -> LinearFit:
        """A slope for the aggregator's outputs, and with a `penalty` one for each covariate."""
        kept, draws = np.flatnonzero(weights), scores.shape[1]
        rows = kept.repeat(draws)
        targets = self.loss_targets(patients.targets[kept]).repeat(draws, axis=0)
        shares = weights[rows].astype(float) / draws
        return fit_linear(
            lambda outputs: self.loss(outputs, targets, shares),
            patients.covariates[rows, : 0 if penalty is None else None],
            self.n_outputs,
            penalty=penalty or 0,
            base=self.outputs(scores[kept]).reshape(len(rows), -1),
            min_base_spread=min_spread,
        )

    # Deciding

    def decision_rule(self, settings: TuneSettings, clinical: Sequence[str | None]) -> DecisionRule:
        """From the user's options, which are refused if they don't fit the task."""
        of_classes = ("threshold", "sensitivity", "side_column", "prior_column", "prior", "factor")
        refuse_options(settings, of_classes, self.name)
        return DecisionRule()

    def fit_decision(
        self, rule: DecisionRule, scores: Array, patients: Patients, weights: Array
    ) -> Decision:
        """Learn from out-of-fold scores of the patients that have weight, and from no other."""
        return Decision()

    # Judging

    @abstractmethod
    def measure(self, predictions: Predictions, weights: Array) -> dict[str, Array]:
        """Every metric under each of the (weightings, patients). An undefined value is NaN."""

    def main_score(self, scores: Array, patients: Patients, weights: Array) -> Array:
        """The main metric of an aggregator's own scores, under each weighting."""
        return self.measure(Predictions.of(patients, scores), weights)[self.main_metric()]

    def sample_size(self, metric: str, patients: Patients) -> int:
        """How many patients a metric rests on, for an exact interval."""
        return len(patients)

    def compare(self, first: Predictions, second: Predictions) -> list[Difference]:
        """Tests of whether two models differ on the same patients."""
        name = self.main_metric()
        return [
            bootstrap_test(
                self.metrics[name].title,
                lambda each, weights: self.measure(each, weights)[name],
                first,
                second,
            )
        ]

    # Showing

    def answer(self, predictions: Predictions, row: int, draw: int) -> dict[str, Any]:
        """One prediction, as users see it."""
        return {"prediction": float(predictions.scores[row, draw, 0])}

    def further_columns(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        """What a file holds of an answer beyond `answer_fields`."""
        return {}

    @classmethod
    def of_files(
        cls, files: Sequence[tuple[Table, Self | None]], *, positive: str | None = None
    ) -> Self:
        """The task that files of predictions share. Each comes with its model's, if known."""
        return next((task for _, task in files if task), cls())

    def read_answers(self, file: Table) -> tuple[Array, Array, Array]:
        """The target, the scores and the call in each row of a file of predictions."""
        scores = file.numbers("prediction")[:, None]
        return file.numbers("label"), scores, np.zeros(len(file), int)

    def score_index(self, name: str) -> int:
        places = {value_key(each): place for place, each in enumerate(self.score_names)}
        if value_key(name) not in places:
            has = some_of(self.score_names) or "no classes"
            raise InputError(f"there is no class {name!r}; the model has {has}")
        return places[value_key(name)]

    def explained_score(self) -> int | None:
        """The score that tiles are ranked by. None stands for the patient's highest."""
        return 0

    def describe(self, targets: Array) -> str:
        """What `counts` leaves unsaid about some patients' labels."""
        return ""

    def facts(self, target: str) -> dict[str, str]:
        """What a model card says of the task."""
        return {"Predicts": f"{target} ({self.name})"}

    def charts(self, groups: Mapping[str, Predictions]) -> list[Chart]:
        return []

    def examples(self, predictions: Predictions) -> dict[str, list[Example]]:
        """Under each title, patients from the most telling."""
        order = np.argsort(predictions.scores[..., 0].mean(axis=1), kind="stable")
        ends = {"Highest scores": order[::-1], "Lowest scores": order}
        return {
            title: [
                Example(row, 0, f"scored {predictions.scores[row, :, 0].mean():.3g}")
                for row in rows[:_EXAMPLES].tolist()
            ]
            for title, rows in ends.items()
        }


def refuse_options(settings: object, names: Sequence[str], task: str) -> None:
    for name in names:
        if getattr(settings, name) not in (None, (), {}):
            instead = "; pass it as --covariate" if name in ("side_column", "prior_column") else ""
            raise InputError(
                f"--{name.replace('_', '-')} is not for {task}{instead or '; leave it out'}"
            )
