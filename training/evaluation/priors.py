"""What a clinical column adds to the image's probability."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field

from eigenslide.store.recipe import Frozen
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.evaluation.metrics import Patients

LEFT_FACTOR = 0.1
_IMAGINED_PATIENTS = 2.0
_SCALING_STEPS = 15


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
        if self.kind == "odds":
            return f"odds learned for each {self.column}"
        listed = ", ".join(f"{value} × {factor:g}" for value, (_, factor) in self.table.items())
        return f"{self.column}: {listed}, otherwise × {self.otherwise[1]:g}"

    def factors(self, values: Sequence[str | None]) -> Array:
        """(values, classes)."""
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

        def totals(rows: Array) -> Array:
            columns = [np.bincount(patients.clinical, weights * c, len(values)) for c in rows.T]
            return np.stack(columns, axis=1)

        observed = totals(np.eye(n_classes)[patients.labels])
        factors = np.ones_like(observed)
        for _ in range(_SCALING_STEPS):
            expected = totals(self.apply(probabilities, factors[patients.clinical]).mean(axis=1))
            factors = (observed + _IMAGINED_PATIENTS) / (expected / factors + _IMAGINED_PATIENTS)
        table = {v: tuple(row) for v, row in zip(values, factors.tolist(), strict=True) if v}
        return self.model_copy(update={"table": table, "otherwise": (1.0,) * n_classes})
