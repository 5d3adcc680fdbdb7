"""Clinical covariates, which join the image's score in a linear model after the aggregator."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from pydantic import Field, SerializeAsAny

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.settings import Frozen
from eigenslide.core.tables import is_missing
from eigenslide.training.cohorts.spellings import are_numbers, number_in, value_key
from eigenslide.training.tasks.base import Decision, DecisionRule, Task
from eigenslide.training.tasks.linear import LinearFit
from eigenslide.training.tasks.predictions import Patients, Predictions

MAX_CATEGORIES = 100
_PENALTY = 1.0


class Covariate(Frozen):
    """How one column becomes numbers. A missing or unknown value becomes the training average."""

    name: str
    categories: dict[str, float] = {}
    """Each one's share of the training patients. Empty for a column of numbers."""
    mean: float = 0
    spread: float = 1
    limits: tuple[float, float] = (0, 0)
    """A number beyond the training range counts as that range's end."""

    @classmethod
    def fit(cls, name: str, values: Sequence[str | None]) -> Self:
        known = Counter(value for value in values if value is not None)
        if len(known) < 2:
            raise InputError(
                f"covariate {name!r} needs two different values among training patients"
            )
        if are_numbers(list(known), name, min_count=0):
            numbers = np.array([number_in(value) for value in known.elements()], float)
            limits = numbers.min(), numbers.max()
            return cls(name=name, mean=numbers.mean(), spread=numbers.std() or 1, limits=limits)
        if len(known) > MAX_CATEGORIES:
            raise InputError(
                f"covariate {name!r} has {len(known):,} categories, and the limit is "
                f"{MAX_CATEGORIES}; add a column that groups them"
            )
        return cls(name=name, categories={v: n / known.total() for v, n in sorted(known.items())})

    def read(self, text: str | None) -> str | float | None:
        """A value in any spelling, or None if it is missing or an unknown category."""
        if text is not None and self.categories:
            return next((c for c in self.categories if value_key(c) == value_key(text)), None)
        if text is None or is_missing(text):
            return None
        if (number := number_in(text)) is None:
            raise InputError(f"the model takes {self.name!r} as a number, not {text!r}")
        return number

    def columns(self, texts: Sequence[str | None]) -> Array:
        values = list(map({text: self.read(text) for text in set(texts)}.get, texts))
        if self.categories:
            chosen = np.array(values, object)[:, None] == np.array(list(self.categories), object)
            return np.asarray(
                (chosen - list(self.categories.values())) * chosen.any(axis=1)[:, None]
            )
        numbers = np.clip(np.array(values, float), *self.limits)
        return np.asarray(np.nan_to_num((numbers - self.mean) / self.spread))[:, None]


def design_matrix(
    covariates: Sequence[Covariate], values: Mapping[str, Sequence[str | None]], count: int
) -> Array:
    """A row for each of `count` patients."""
    parts = (each.columns(values.get(each.name, (None,) * count)) for each in covariates)
    return np.hstack([np.empty((count, 0)), *parts])


class Coefficients(Frozen):
    image: float
    slopes: tuple[tuple[float, ...], ...]
    intercepts: tuple[float, ...]

    @classmethod
    def of(cls, fit: LinearFit) -> Self:
        return cls(
            image=fit.base_slope, slopes=fit.slopes.tolist(), intercepts=fit.intercepts.tolist()
        )

    def scores(self, task: Task, image_scores: Array, patients: Patients) -> Array:
        fit = LinearFit(np.array(self.slopes), np.array(self.intercepts), self.image)
        return task.scores(fit.outputs(patients.covariates[:, None], task.outputs(image_scores)))


class CovariateDecision(Decision):
    """The image and the covariates together, beside each of them alone."""

    task: Task = Field(exclude=True)
    covariates: tuple[Covariate, ...]
    together: Coefficients
    alone: Coefficients
    decisions: tuple[SerializeAsAny[Decision], ...]
    """The task's own: for the two together, for the image, and for the covariates."""

    def apply(self, scores: Array, patients: Patients) -> Predictions:
        each = _three_ways(self.task, self.together, self.alone, scores, patients)
        both, image, covariates = (
            decision.apply(own, patients)
            for decision, own in zip(self.decisions, each, strict=True)
        )
        return replace(both, image_only=image, covariates_only=covariates)

    def details(self, scores: Array, horizons: Sequence[float]) -> dict[str, Any]:
        return self.decisions[0].details(scores, horizons)


def fit_decision(
    task: Task,
    rule: DecisionRule,
    covariates: Sequence[Covariate],
    scores: Array,
    patients: Patients,
    weights: Array,
) -> Decision:
    """The task's own decision, after the covariates if there are any."""
    if not covariates:
        return task.fit_decision(rule, scores, patients, weights)
    fit = partial(task.fit_on_scores, patients=patients, weights=weights, penalty=_PENALTY)
    together = Coefficients.of(fit(scores))
    # A score that is the same for everyone leaves the covariates to themselves.
    alone = Coefficients.of(fit(np.ones_like(scores[:, :1]) / task.n_scores))
    alone = alone.model_copy(update={"image": 0})
    each = _three_ways(task, together, alone, scores, patients)
    decisions = tuple(task.fit_decision(rule, own, patients, weights) for own in each)
    return CovariateDecision(
        task=task,
        covariates=tuple(covariates),
        together=together,
        alone=alone,
        decisions=decisions,
        threshold=decisions[0].threshold,
    )


def read_decision(task: Task, stated: Mapping[str, Any]) -> Decision:
    if "covariates" not in stated:
        return task.decision_class.model_validate(stated)
    decisions = [read_decision(task, each) for each in stated["decisions"]]
    return CovariateDecision.model_validate({**stated, "task": task, "decisions": decisions})


def _three_ways(
    task: Task, together: Coefficients, alone: Coefficients, scores: Array, patients: Patients
) -> tuple[Array, Array, Array]:
    return together.scores(task, scores, patients), scores, alone.scores(task, scores, patients)
