"""What a task is. Reading, fitting, judging and showing all ask it what labels and scores mean.

A patient's *label* is what the table says, and the *target* is that label as numbers. A network
gives *outputs*, which become the aggregator's *scores*, such as class probabilities. A `Decision`
turns those into the model's `Predictions`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Frozen
from eigenslide.core.tables import Table
from eigenslide.training.cohorts.patients import PatientTable, read_numbers
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.cohorts.spellings import value_key
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.metrics import Difference, Metric, bootstrap_test
from eigenslide.training.tasks.predictions import Patients, Predictions
from eigenslide.training.tasks.priors import Prior

if TYPE_CHECKING:
    from torch import Tensor

_THIRDS = ("lower third", "middle third", "upper third")
_EXAMPLES = 2


class Strata(NamedTuple):
    """Groups of patients with like targets. Folds and matched bag sizes are balanced over them."""

    codes: Array
    names: tuple[str, ...]

    def counts(self, rows: Array | slice = slice(None)) -> Array:
        return np.bincount(self.codes[rows], minlength=len(self.names))


class Chart(NamedTuple):
    """Lines for a report, by name, each as its x and y."""

    caption: str
    x: str
    y: str
    lines: Mapping[str, tuple[Array, Array]]
    style: Literal["line", "steps", "marked line", "points"] = "line"
    diagonal: bool = False
    unit_square: bool = False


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
    def read_labels(
        cls, table: PatientTable, settings: LabelSettings
    ) -> tuple[Self, dict[str, Any], list[str]]:
        """The task, the label of each patient who has one, and notes for the user."""
        if settings.positive or settings.negative or settings.relabel:
            raise InputError(f"--positive, --negative and --relabel are not for {cls.name}")
        return cls(), read_numbers(table, settings.target), []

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

    def adopt(self, other: Self, targets: Array, settings: LabelSettings) -> Array:
        """The targets of another cohort, in the terms of this task's model."""
        return targets

    def strata(self, targets: Array) -> Strata:
        thirds = np.searchsorted(np.quantile(targets, [1 / 3, 2 / 3]), targets)
        present, codes = np.unique(thirds, return_inverse=True)
        return Strata(codes, tuple(_THIRDS[third] for third in present))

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
    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum over some patients, from their (patients, outputs)."""

    def scores(self, outputs: Array) -> Array:
        """From (..., outputs) to (..., scores)."""
        return outputs.astype(np.float64)

    def are_scores(self, values: Array) -> bool:
        return bool(np.isfinite(values).all())

    def contrast(self, score_index: int) -> Array:
        """The weights on the outputs that raise one score."""
        return np.ones(1)

    def fit_linear(
        self, rows: Array, targets: Array, weights: Array, *, penalty: float
    ) -> tuple[Array, Array]:
        """Slopes, (scores, width), and intercepts that minimise loss + penalty × |slopes|² / 2."""
        import torch

        x, y, w = (
            torch.as_tensor(each, dtype=torch.float32)
            for each in (rows, self.loss_targets(targets), weights)
        )
        slopes = torch.zeros(self.n_outputs, x.shape[1], requires_grad=True)
        intercepts = torch.zeros(self.n_outputs, requires_grad=True)
        optimiser = torch.optim.LBFGS([slopes, intercepts], 1, 200, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimiser.zero_grad()
            total = self.loss(x @ slopes.T + intercepts, y, w) + penalty * slopes.square().sum() / 2
            (mean := total / len(x)).backward()
            return mean

        optimiser.step(objective)
        return slopes.detach().numpy(), intercepts.detach().numpy()

    # Deciding

    def decision_rule(self, settings: TuneSettings, clinical: Sequence[str | None]) -> DecisionRule:
        """From the user's options, which are refused if they don't fit the task."""
        for name in ("threshold", "sensitivity", "side_column", "prior_column", "prior", "factor"):
            if getattr(settings, name) not in (None, (), {}):
                raise InputError(f"--{name.replace('_', '-')} is not for {self.name}; leave it out")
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
