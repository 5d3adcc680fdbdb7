"""What a clinical column adds to the image's probability."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal, Self

import numpy as np
from pydantic import Field
from scipy.optimize import minimize
from scipy.special import chdtri, log_softmax

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Frozen
from eigenslide.core.tables import is_missing
from eigenslide.training.cohorts.spellings import (
    MAX_NUMBERED_CATEGORIES,
    are_numbers,
    number_in,
    side_of,
    value_key,
)
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.predictions import Patients

LEFT_FACTOR = 0.1
MAX_PRIOR_VALUES = 200
_IMAGINED_PATIENTS = 2.0
_SCALING_STEPS = 15
_SMOOTHING = 1e-9
_TEST_LEVEL = 0.05


class Trend(Frozen):
    """Log odds that are linear in a number, within the range that training saw."""

    low: float = 0
    high: float = 0
    offsets: tuple[float, ...] = ()
    slopes: tuple[float, ...] = ()

    def factors(self, numbers: Array) -> Array:
        """(numbers, classes). A missing number has no effect."""
        logs = np.clip(numbers, self.low, self.high)[:, None] * self.slopes + self.offsets
        return np.asarray(np.exp(np.nan_to_num(logs)))

    @classmethod
    def fit(cls, probabilities: Array, labels: Array, numbers: Array, weights: Array) -> Self:
        """A logistic regression on top of the image's odds, with a unit normal prior."""
        n_classes, known = probabilities.shape[-1], ~np.isnan(numbers)
        if not known.any():
            return cls(offsets=(0,) * n_classes, slopes=(0,) * n_classes)
        image = np.log(probabilities[known] + _SMOOTHING)
        numbers, weights, truth = numbers[known], weights[known], np.eye(n_classes)[labels[known]]
        centre, scale = numbers.mean(), numbers.std() or 1
        design = np.column_stack([np.ones(len(numbers)), (numbers - centre) / scale])

        def loss(x: Array) -> tuple[float, Array]:
            logs = log_softmax(image + (design @ x.reshape(2, -1))[:, None], axis=-1)
            errors = weights[:, None] * (np.exp(logs).mean(axis=1) - truth)
            fit = weights @ (truth * logs.mean(axis=1)).sum(axis=1)
            return x @ x / 2 - fit, x + (design.T @ errors).ravel()

        found = minimize(loss, np.zeros(2 * n_classes), jac=True, method="L-BFGS-B", tol=1e-6)
        offsets, slopes = found.x.reshape(2, -1)
        return cls(
            low=numbers.min(),
            high=numbers.max(),
            offsets=tuple(offsets - slopes * centre / scale),
            slopes=tuple(slopes / scale),
        )


class Prior(Frozen):
    """Factors for each value of a clinical column, one for each class.

    `factors` multiplies the positive class's probability, as in CIMIL-CRC (Hezi et al.), and the
    product is no longer calibrated. `odds` multiplies the odds, by factors that are learned.
    """

    kind: Literal["factors", "odds"]
    column: str
    sides: bool
    """The column holds anatomic sites, which are read as left or right."""
    table: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    otherwise: tuple[float, ...] = ()
    """The factors of a value that is missing, or not in the table."""
    trend: Trend | None = None
    """In place of the table, for a column of numbers."""

    @classmethod
    def of_factors(
        cls, column: str, factors: Mapping[str, float], *, sides: bool, otherwise: float
    ) -> Self:
        table: dict[str, tuple[float, ...]] = {
            value: (1.0, factor) for value, factor in factors.items()
        }
        return cls(
            kind="factors", column=column, sides=sides, table=table, otherwise=(1, otherwise)
        )

    def describe(self) -> str:
        if self.trend:
            return f"odds learned as a trend in {self.column}"
        if self.kind == "odds":
            return f"odds learned for each {self.column}"
        listed = ", ".join(f"{value} × {factor:g}" for value, (_, factor) in self.table.items())
        return f"{self.column}: {listed}, otherwise × {self.otherwise[1]:g}"

    def value_of(self, text: str | None) -> str | None:
        """A clinical value as the table spells it, or None if it isn't there."""
        if text is None or is_missing(text):
            return None
        if self.trend:
            if number_in(text) is None:
                raise InputError(f"the prior takes {self.column!r} as a number, not {text!r}")
            return text
        if not self.sides:
            return next((v for v in self.table if value_key(v) == value_key(text)), None)
        try:
            return side_of(text)
        except KeyError:
            raise InputError(
                f"{text!r} is no colorectal site that is known here; write left, right or unknown"
            ) from None

    def factors(self, values: Sequence[str | None]) -> Array:
        """(values, classes)."""
        if self.trend:
            return self.trend.factors(_numbers(values))
        return np.array([self.table.get(value or "", self.otherwise) for value in values])

    def apply(self, probabilities: Array, factors: Array) -> Array:
        """Update (patients, draws, classes) probabilities by (patients, classes) factors."""
        updated = probabilities * factors[:, None]
        if self.kind == "odds":
            return np.asarray(updated / updated.sum(axis=-1, keepdims=True))
        updated[..., 0] = 1 - updated[..., 1]
        return np.asarray(updated)

    def fit(self, probabilities: Array, patients: Patients, weights: Array) -> Self:
        """Learn the odds that remain once the image is known, so that nothing counts twice.

        This is iterative scaling under a gamma prior (Caron and Doucet 2012), which holds a rare
        value's factors near one.
        """
        if self.kind == "factors":
            return self
        n_classes = probabilities.shape[-1]
        values = patients.clinical_values
        if self.trend:
            numbers = _numbers(values)[patients.clinical]
            trend = Trend.fit(probabilities, patients.targets, numbers, weights)
            return self.model_copy(update={"trend": trend})

        def totals(rows: Array) -> Array:
            columns = [np.bincount(patients.clinical, weights * c, len(values)) for c in rows.T]
            return np.stack(columns, axis=1)

        observed = totals(np.eye(n_classes)[patients.targets])
        factors = np.ones_like(observed)
        for _ in range(_SCALING_STEPS):
            expected = totals(self.apply(probabilities, factors[patients.clinical]).mean(axis=1))
            factors = (observed + _IMAGINED_PATIENTS) / (expected / factors + _IMAGINED_PATIENTS)
        table = {v: tuple(row) for v, row in zip(values, factors.tolist(), strict=True) if v}
        return self.model_copy(update={"table": table, "otherwise": (1.0,) * n_classes})

    def update(self, probabilities: Array, patients: Patients) -> Array:
        return self.apply(probabilities, self.factors(patients.clinical_values)[patients.clinical])

    def is_informative(self, probabilities: Array, patients: Patients, weights: Array) -> bool:
        """Whether the column tells anything that the image doesn't, by a likelihood-ratio test."""
        known = np.array([value is not None for value in patients.clinical_values])
        rows = np.flatnonzero(known[patients.clinical])
        probabilities, patients, weights = probabilities[rows], patients.take(rows), weights[rows]
        values = len(np.unique(patients.clinical))
        if values < 2:
            return False

        def log_likelihood(these: Patients) -> float:
            odds = self.model_copy(update={"kind": "odds"}).fit(probabilities, these, weights)
            own = odds.update(probabilities, these)[np.arange(len(these)), :, these.targets]
            return float(weights @ np.log(own + _SMOOTHING).mean(axis=1))

        all_alike = replace(patients, clinical=np.full(len(patients), patients.clinical[0]))
        freedom = (1 if self.trend else values - 1) * (probabilities.shape[-1] - 1)
        gain = log_likelihood(patients) - log_likelihood(all_alike)
        return bool(2 * gain > chdtri(freedom, _TEST_LEVEL))


def _numbers(values: Sequence[str | None]) -> Array:
    return np.array([value and _number(value) for value in values], float)


_number = lru_cache(2**16)(number_in)


def priors_to_try(
    settings: TuneSettings, clinical: Sequence[str | None], n_classes: int
) -> tuple[Prior | None, ...]:
    column, sides = settings.side_column or settings.prior_column, bool(settings.side_column)
    if column is None:
        if settings.factor or set(settings.prior) - {"none"}:
            raise InputError("a prior needs a column; pass --side-column or --prior-column")
        return (None,)
    values = sorted({value for value in clinical if value})
    numeric = not settings.factor and are_numbers(values, column, min_count=MAX_NUMBERED_CATEGORIES)
    if len(values) > MAX_PRIOR_VALUES and not numeric:
        raise InputError(
            f"column {column!r} has {len(values):,} different values, and a prior takes "
            f"{MAX_PRIOR_VALUES}; add a column that groups them"
        )
    contenders = ("none", "odds", "factors")[: 3 if sides and n_classes == 2 else 2]
    kinds = settings.prior or (("factors",) if settings.factor else contenders)
    if settings.factor and "factors" not in kinds:
        raise InputError("--factor has no effect without --prior factors; drop one of them")
    priors: list[Prior | None] = []
    for kind in dict.fromkeys(kinds):
        if kind == "factors":
            priors += _factor_priors(settings, column, values, n_classes)
        elif kind == "odds":
            trend = Trend() if numeric else None
            priors.append(Prior(kind="odds", column=column, sides=sides, trend=trend))
        else:
            priors.append(None)
    return tuple(priors)


def _factor_priors(
    settings: TuneSettings, column: str, values: list[str], n_classes: int
) -> list[Prior]:
    if n_classes > 2:
        raise InputError("factors multiply a positive class's probability; pass --prior odds")
    spelling = {value_key(v): v for v in (("left", "right") if settings.side_column else values)}
    if unknown := [value for value in settings.factor if value_key(value) not in spelling]:
        raise InputError(
            f"--factor names {some_of(unknown)}, but column {column!r} has "
            f"{some_of(spelling.values(), most=12)}"
        )
    given = {spelling[value_key(value)]: factor for value, factor in settings.factor.items()}
    if settings.side_column:
        return [
            Prior.of_factors(
                column, {"left": LEFT_FACTOR, "right": beta} | given, sides=True, otherwise=beta
            )
            for beta in settings.beta
        ]
    if not given:
        raise InputError(f"--prior factors needs --factor VALUE=FACTOR for values of {column!r}")
    return [Prior.of_factors(column, dict.fromkeys(values, 1.0) | given, sides=False, otherwise=1)]
