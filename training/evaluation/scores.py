"""Metrics as they are reported: plain numbers, with patient-bootstrap intervals beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ConfigDict
from scipy.special import betaincinv

from eigenslide.core.arrays import Array
from eigenslide.core.settings import Frozen
from eigenslide.training.tasks.base import Task
from eigenslide.training.tasks.metrics import INTERVAL_PERCENTILES, Metric, defined, resamples
from eigenslide.training.tasks.predictions import Patients, Predictions
from eigenslide.training.tasks.registry import task_class

_FEW_PATIENTS = 10


class Metrics(Frozen):
    """Each of the task's metrics is an attribute, such as `auroc`. An undefined one is None."""

    model_config = ConfigDict(extra="allow")

    task: str
    patients: int
    intervals: dict[str, tuple[float, float]]
    """The 95% interval of each defined metric."""

    if TYPE_CHECKING:

        def __getattr__(self, metric: str) -> float | None: ...

    def values(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in task_class(self.task).metrics}

    @property
    def main(self) -> float | None:
        return self.values()[task_class(self.task).main_metric()]

    @property
    def beats_chance(self) -> bool:
        kind = task_class(self.task)
        return beats_chance(kind, self.intervals.get(kind.main_metric()))

    def shown(self, metric: str) -> str:
        return shown(getattr(self, metric), self.intervals.get(metric))


class Estimate(Frozen):
    value: float
    interval: tuple[float, float] | None

    @property
    def shown_as_difference(self) -> str:
        spread = " ({:+.3f} to {:+.3f})".format(*self.interval) if self.interval else ""
        return f"{self.value:+.3f}{spread}"


class Shortcuts(Frozen):
    """The main metric of what needs no look at the tissue. None where the column is absent."""

    bag_size: float | None
    hospital: float | None
    prior: float | None


class Scores(Metrics):
    """How a model does on one group of patients, prior or covariates included."""

    method: str
    without_prior: Metrics | None = None
    image_alone: Metrics | None = None
    covariates_alone: Metrics | None = None
    gain: Estimate | None = None
    """What the image adds to the covariates, in the main metric. These three need covariates."""
    hospitals: dict[str, Metrics]
    shortcuts: Shortcuts
    bag_sizes_matched: bool
    """Bag size predicted these patients' labels, so they were scored on size-matched sub-bags."""
    all_tiles: Metrics | None = None
    """For held-out patients with matched sizes: their scores on whole bags, which size may lift."""

    def parts(self) -> dict[str, Metrics]:
        """The model's scores and those of its parts, by title."""
        if self.covariates_alone and self.image_alone:
            return {
                "Covariates alone": self.covariates_alone,
                "Image alone": self.image_alone,
                "Both": self,
            }
        if self.without_prior:
            return {"With the prior": self, "Image alone": self.without_prior}
        return {"Score": self}


def with_parts(metrics: Sequence[Metrics], gain: Estimate | None) -> dict[str, Any]:
    """The fields of `Scores`, from the metrics of each of `Predictions.parts`."""
    whole, *parts = metrics
    names = ("image_alone", "covariates_alone") if len(parts) == 2 else ("without_prior",)
    return {**dict(whole), **dict(zip(names, parts, strict=False)), "gain": gain}


def beats_chance(task: type[Task], main_interval: tuple[float, float] | None) -> bool:
    return main_interval is not None and main_interval[0] > task.chance


@dataclass(frozen=True)
class Bootstrap:
    """Samples of patients, drawn with replacement."""

    count: int
    seed: int

    def samples(self, patients: Patients) -> Array:
        return resamples(len(patients), self.count, self.seed)

    def measure(self, task: Task, predictions: Predictions) -> dict[str, Array]:
        """Each metric on the patients as they are, and then on each sample."""
        patients = predictions.patients
        return task.measure(predictions, np.vstack([patients.once(), self.samples(patients)]))

    def metrics(self, task: Task, predictions: Predictions) -> Metrics:
        """Those of a fixed model, with percentile intervals."""
        measured = self.measure(task, predictions)
        return reported(
            task,
            {name: values[0] for name, values in measured.items()},
            {name: values[1:] for name, values in measured.items()},
            predictions.patients,
        )

    def difference(
        self, task: Task, first: Predictions, second: Predictions, metric: str
    ) -> Estimate | None:
        """First less second, with an interval from samples that the two share."""
        values = self.measure(task, first)[metric] - self.measure(task, second)[metric]
        return paired_estimate(task, values[0], values[1:], first.patients)

    def by_hospital(self, task: Task, predictions: Predictions) -> dict[str, Metrics]:
        hospitals = predictions.patients.hospitals
        return {
            name: self.metrics(task, predictions.take(np.flatnonzero(hospitals == name)))
            for name in sorted(set(hospitals) - {""})
        }


def reported(
    task: Task, point: Mapping[str, float], samples: Mapping[str, Array], patients: Patients
) -> Metrics:
    values = {name: defined(point[name]) for name in task.metrics}
    intervals = {
        name: _interval(task.metrics[name], samples[name], task.sample_size(name, patients))
        for name, value in values.items()
        if value is not None and not np.isnan(samples[name]).all()
    }
    return Metrics(task=task.name, patients=len(patients), intervals=intervals, **values)


def _interval(metric: Metric, samples: Array, patients: int) -> tuple[float, float]:
    """The percentile interval, widened to the exact one (Clopper and Pearson 1934) where it fails.

    It fails where nearly every sample gives one value, as when all patients were called rightly or
    all alike, and for the sensitivity or specificity of a handful.
    """
    low, high, middle = np.nanpercentile(samples, (*INTERVAL_PERCENTILES, 50))
    fails = np.isclose(low, high) or (metric.one_sided and patients < _FEW_PATIENTS)
    if fails and np.isfinite(span := metric.high - metric.low):
        exact = metric.low + span * exact_interval((middle - metric.low) / span, patients)
        low, high = min(low, exact[0]), max(high, exact[1])
    return low, high


def paired_estimate(
    task: Task, value: float, samples: Array, patients: Patients
) -> Estimate | None:
    if np.isnan(value) or np.isnan(samples).all():
        return None
    low, high = np.nanpercentile(samples, INTERVAL_PERCENTILES)
    if np.isclose(low, high):
        # Two models that agree on these few patients may still differ on this share of others.
        reach = exact_interval(0, task.sample_size(task.main_metric(), patients))[1]
        low, high = low - reach, high + reach
    return Estimate(value=value, interval=(low, high))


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
    to = " to " if interval and interval[0] < 0 else "–"
    spread = f" ({interval[0]:.{digits}f}{to}{interval[1]:.{digits}f})" if interval else ""
    return f"{value:.{digits}f}{spread}"
