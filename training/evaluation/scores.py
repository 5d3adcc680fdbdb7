"""Metrics as they are reported: plain numbers, with patient-bootstrap intervals beside them."""

from collections.abc import Mapping

import numpy as np
from scipy.special import betaincinv

from eigenslide.core.arrays import Array
from eigenslide.core.settings import Frozen
from eigenslide.training.tasks.metrics import Calls, Patients, measure

INTERVAL_PERCENTILES = (2.5, 97.5)
CHANCE = 0.5
_FEW_PATIENTS = 10

TITLES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "f1": "F1",
    "kappa": "Kappa",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "npv": "NPV",
}


class Metrics(Frozen):
    """A metric that these patients leave undefined is None."""

    patients: int
    auroc: float | None
    auprc: float | None
    f1: float | None
    kappa: float | None
    accuracy: float | None
    balanced_accuracy: float | None
    sensitivity: float | None
    specificity: float | None
    npv: float | None
    intervals: dict[str, tuple[float, float]]
    """The 95% interval of each defined metric."""

    def values(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in METRICS}

    @property
    def beats_chance(self) -> bool:
        return beats_chance(self.intervals.get("auroc"))

    def shown(self, metric: str) -> str:
        return shown(getattr(self, metric), self.intervals.get(metric))


METRICS = tuple(name for name in Metrics.model_fields if name not in ("patients", "intervals"))


class Shortcuts(Frozen):
    """The AUROC of what needs no look at the tissue. None where the column is absent."""

    bag_size: float | None
    hospital: float | None
    prior: float | None


class Scores(Metrics):
    """How a model does on one group of patients, prior included."""

    method: str
    without_prior: Metrics | None
    hospitals: dict[str, Metrics]
    shortcuts: Shortcuts
    bag_sizes_matched: bool
    """Bag size predicted these patients' labels, so they were scored on size-matched sub-bags."""
    all_tiles: Metrics | None = None
    """For held-out patients with matched sizes: their scores on whole bags, which size may lift."""


def beats_chance(auroc_interval: tuple[float, float] | None) -> bool:
    return auroc_interval is not None and auroc_interval[0] > CHANCE


def resamples(patients: int, count: int, seed: int) -> Array:
    """How often each of `count` bootstrap samples holds each patient, (count, patients)."""
    rng = np.random.default_rng(seed)
    samples = (rng.integers(patients, size=patients) for _ in range(count))
    return np.stack([np.bincount(s, minlength=patients).astype(np.float32) for s in samples])


def with_intervals(calls: Calls, patients: Patients, *, bootstraps: int, seed: int) -> Metrics:
    """The metrics of a fixed model, with percentile intervals."""
    point = measure(calls, patients, np.ones((1, len(patients))))
    samples = measure(calls, patients, resamples(len(patients), bootstraps, seed))
    return reported({name: float(value[0]) for name, value in point.items()}, samples, patients)


def by_hospital(
    calls: Calls, patients: Patients, *, bootstraps: int, seed: int
) -> dict[str, Metrics]:
    groups = {
        name: np.flatnonzero(patients.hospitals == name)
        for name in sorted(set(patients.hospitals) - {None})
    }
    return {
        name: with_intervals(
            calls.take(rows), patients.take(rows), bootstraps=bootstraps, seed=seed
        )
        for name, rows in groups.items()
    }


def reported(
    point: Mapping[str, float], samples: Mapping[str, Array], patients: Patients
) -> Metrics:
    values = {name: defined(point[name]) for name in METRICS}
    intervals = {
        name: _interval(name, samples[name], patients.labels)
        for name, value in values.items()
        if value is not None and not np.isnan(samples[name]).all()
    }
    return Metrics.model_validate({"patients": len(patients), "intervals": intervals, **values})


def _interval(metric: str, samples: Array, labels: Array) -> tuple[float, float]:
    """The percentile interval, widened to the exact one (Clopper and Pearson 1934) where it fails.

    It fails where nearly every sample gives one value, as when all patients were called rightly or
    all alike, and for the sensitivity or specificity of a handful.
    """
    low, middle, high = np.nanpercentile(
        samples, (INTERVAL_PERCENTILES[0], 50, INTERVAL_PERCENTILES[1])
    )
    counts = np.unique(labels, return_counts=True)[1]
    of_a_class = {"specificity": counts[0], "sensitivity": counts[-1]} if len(counts) <= 2 else {}
    patients = {"accuracy": len(labels), **of_a_class}.get(metric, counts.min())
    if np.isclose(low, high) or (metric in of_a_class and patients < _FEW_PATIENTS):
        floor = -1 if metric == "kappa" else 0
        exact = floor + (1 - floor) * exact_interval((middle - floor) / (1 - floor), patients)
        low, high = min(low, exact[0]), max(high, exact[1])
    return low, high


def exact_interval(share: float, patients: int) -> Array:
    right, tail = np.clip(share, 0, 1) * patients, INTERVAL_PERCENTILES[0] / 100
    wrong = patients - right
    low = betaincinv(right, wrong + 1, tail) if right else 0
    return np.array([low, betaincinv(right + 1, wrong, 1 - tail) if wrong else 1])


def shown(
    value: float | None, interval: tuple[float, float] | None = None, *, digits: int = 2
) -> str:
    """A metric for people to read, such as `0.82 (0.71–0.90)`."""
    if value is None:
        return "undefined"
    while interval and digits < 6 and len({f"{end:.{digits}f}" for end in interval}) == 1:
        digits += 1
    spread = f" ({interval[0]:.{digits}f}–{interval[1]:.{digits}f})" if interval else ""
    return f"{value:.{digits}f}{spread}"


def defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
