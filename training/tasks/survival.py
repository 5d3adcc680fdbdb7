"""Predicting the time to an event, with Cox's model. A target is a time and an event flag.

A score is a log hazard ratio, so a higher one stands for an earlier event.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.tables import Table
from eigenslide.training.cohorts.events import event_column_of, looks_like_follow_up, read_events
from eigenslide.training.cohorts.patients import PatientTable, read_numbers
from eigenslide.training.cohorts.settings import TargetSettings
from eigenslide.training.tasks.base import (
    Chart,
    Decision,
    DecisionRule,
    Labels,
    Strata,
    Task,
    quantile_strata,
)
from eigenslide.training.tasks.metrics import Metric, concordance
from eigenslide.training.tasks.predictions import Patients, Predictions

RISK_GROUPS = ("low", "intermediate", "high")
_MIN_SPREAD = 0.05
_MAX_BASELINE_POINTS = 500
_FEW_CENSORED = 10
# The partial likelihood ignores a shift of all scores. This holds every fold's model to one level.
_CENTRING = 0.1


def cox_loss(scores: Array, times: Array, events: Array, weights: Array) -> tuple[float, Array]:
    """The negative log partial likelihood with Efron's (1977) ties, and its gradient."""
    moment = np.unique(times, return_inverse=True)[1]
    hazards, dying = weights * np.exp(scores - scores.max()), weights * events

    def by_moment(values: Array) -> Array:
        return np.bincount(moment, values)

    # Each event of a tie sees the others as partly gone: the k-th of d, by k / d.
    tied = by_moment(dying > 0).astype(int)
    of_event = np.repeat(np.arange(len(tied)), tied)
    gone = (np.arange(len(of_event)) - (tied.cumsum() - tied)[of_event]) / tied[of_event]
    at_risk = by_moment(hazards)[::-1].cumsum()[::-1][of_event]
    at_risk = np.maximum(at_risk - gone * by_moment(hazards * events)[of_event], 1e-300)
    counted = by_moment(dying)[of_event] / tied[of_event]
    so_far, spared = (
        np.bincount(of_event, x, len(tied)) for x in (counted / at_risk, gone * counted / at_risk)
    )
    value = counted @ np.log(at_risk) - dying @ (scores - scores.max())
    return float(value), hazards * (so_far.cumsum()[moment] - events * spared[moment]) - dying


def cumulative_hazard(
    times: Array, events: Array, weights: Array, scores: Array | float = 0
) -> tuple[Array, Array]:
    """Breslow's estimate for a score of 0, at each distinct time."""
    moments, moment = np.unique(times, return_inverse=True)
    at_risk = np.bincount(moment, weights * np.exp(scores))[::-1].cumsum()[::-1]
    return moments, np.cumsum(np.bincount(moment, weights * events) / at_risk)


def kaplan_meier(times: Array, events: Array) -> tuple[Array, Array]:
    """Time 0 and each distinct time, and the share without an event from then on."""
    moments, hazard = cumulative_hazard(times, events, np.ones(len(times)))
    return np.append(0, moments), np.append(1, np.cumprod(1 - np.diff(hazard, prepend=0)))


class SurvivalDecision(Decision):
    """Calibrated risks, the cuts between risk groups, and the hazard of a patient of risk 0."""

    slope: float
    intercept: float
    cuts: tuple[float, ...]
    times: tuple[float, ...]
    """The last is where follow-up ended."""
    hazards: tuple[float, ...]
    horizons: tuple[float, ...]
    """The times to give survival at, unless others are asked for."""

    def apply(self, scores: Array, patients: Patients) -> Predictions:
        risks = self.slope * scores + self.intercept
        return Predictions(patients, risks, np.searchsorted(self.cuts, risks[..., 0]))

    def details(self, scores: Array, horizons: Sequence[float]) -> dict[str, Any]:
        if late := [time for time in horizons if time > self.times[-1]]:
            raise InputError(
                f"the model's patients were followed up to {self.times[-1]:g}, so it can't tell "
                f"survival at {late[0]:g}; give a horizon in the unit of the training times"
            )
        horizons = horizons or self.horizons
        hazards = np.append(0, self.hazards)[np.searchsorted(self.times, horizons, side="right")]
        shares = np.exp(-hazards * np.exp(min(scores[0], 700))).tolist()
        return {"survival": {f"{time:.10g}": p for time, p in zip(horizons, shares, strict=True)}}


class Survival(Task):
    name = "survival"
    metrics = {"c_index": Metric("C-index")}
    chance = 0.5
    answer_fields = {"risk": float, "risk_group": str, "image_risk": float}
    patients_per_step = 16
    decision_class = SurvivalDecision

    @classmethod
    def suits(cls, table: PatientTable, settings: TargetSettings) -> bool:
        if settings.event_column is None:
            event = event_column_of(table.table, settings.target)
            if event or looks_like_follow_up(settings.target):
                raise InputError(
                    f"column {settings.target!r} looks like a time to an event, and censored times "
                    "are no measurements; pass --event-column "
                    f"{event or 'with the column of events'}"
                    ", or else --task"
                )
        return settings.event_column is not None

    @classmethod
    def read_labels(cls, table: PatientTable, settings: TargetSettings) -> Labels:
        if settings.event_column is None:
            raise InputError("survival needs --event-column, beside the time in --target")
        times = read_numbers(table, settings.target)
        events, notes = read_events(table, settings)
        excluded = {p: f"{settings.event_column} is unknown" for p in times if p not in events}
        excluded |= {p: f"{settings.target} is negative" for p, time in times.items() if time < 0}
        labels = {p: (time, events[p]) for p, time in times.items() if p not in excluded}
        if zeros := [patient for patient, (time, _) in labels.items() if time == 0]:
            notes.append(
                f"{len(zeros):,} patients have a time of 0, and count as the earliest: "
                f"{some_of(zeros)}"
            )
        return Labels(cls(), labels, notes, excluded)

    def for_labels(
        self, labels: Sequence[Any], training: Sequence[Any], target: str
    ) -> tuple[Self, list[str]]:
        if not any(event for _, event in labels):
            raise InputError(
                f"no patient with a time of 0 or more in {target!r} has an event; check both "
                "columns"
            )
        return self, []

    def targets(self, labels: Sequence[Any]) -> Array:
        return np.array(labels, float).reshape(-1, 2)

    def labels(self, targets: Array) -> dict[str, list[Any]]:
        return {"time": targets[:, 0].tolist(), "event": targets[:, 1].astype(int).tolist()}

    def strata(self, targets: Array, count: int | None = None) -> Strata:
        times, events = targets.T
        if count is None:
            censored = (events == 0).sum()
            if censored >= min(_FEW_CENSORED, events.sum()):
                return Strata(events.astype(int), tuple(self.counts(targets)))
            return quantile_strata(times, 2)
        codes = np.zeros(len(targets), int)
        for rows in (np.flatnonzero(events == kind) for kind in np.unique(events)):
            own = quantile_strata(times[rows], max(1, round(count * len(rows) / len(targets))))
            codes[rows] = own.codes + codes.max() + 1
        present, codes = np.unique(codes, return_inverse=True)
        return Strata(codes, tuple(map(str, present)))

    def counts(self, targets: Array) -> dict[str, int]:
        events = int(targets[:, 1].sum())
        return {"censored": len(targets) - events, "event": events}

    def ideal_scores(self, targets: Array) -> Array:
        """Martingale residuals: each patient's events, less those expected by that time."""
        times, events = targets.T
        moments, hazard = cumulative_hazard(times, events, np.ones(len(times)))
        return np.asarray(events - hazard[np.searchsorted(moments, times)])[:, None]

    def loss_targets(self, targets: Array, *, smoothing: float = 0) -> Array:
        return targets

    def loss(self, outputs: Array, targets: Array, weights: Array) -> tuple[float, Array]:
        value, gradient = cox_loss(outputs[:, 0], targets[:, 0], targets[:, 1], weights)
        level = _CENTRING * (weights @ outputs[:, 0]) / weights.sum()
        return value + level * (weights @ outputs[:, 0]) / 2, (gradient + level * weights)[:, None]

    def fit_decision(
        self, rule: DecisionRule, scores: Array, patients: Patients, weights: Array
    ) -> SurvivalDecision:
        fit = self.fit_on_scores(scores, patients, weights, min_spread=_MIN_SPREAD)
        rows = np.flatnonzero(weights)
        risks, weights = fit.base_slope * scores[rows, 0, 0] + fit.intercepts[0], weights[rows]
        times, events = patients.targets[rows].T
        moments, hazards = cumulative_hazard(times, events, weights, risks)
        steps = np.flatnonzero(np.diff(hazards, prepend=0))
        kept = np.union1d(steps[:: 1 + len(steps) // _MAX_BASELINE_POINTS], [len(moments) - 1])
        thirds = np.quantile(risks, (1 / 3, 2 / 3), weights=weights, method="inverted_cdf")
        above = np.append(np.sort(risks), np.inf)[np.searchsorted(np.sort(risks), thirds, "right")]
        quartiles = np.quantile(moments, (0.25, 0.5, 0.75)).tolist()
        return SurvivalDecision(
            slope=fit.base_slope,
            intercept=fit.intercepts[0],
            # Between two risks, so that rounding can't move a patient across.
            cuts=tuple((thirds + np.minimum(above, thirds + 1)) / 2),
            times=tuple(moments[kept].tolist()),
            hazards=tuple(hazards[kept].tolist()),
            horizons=tuple(sorted({min(float(f"{t:.2g}"), moments[-1]) for t in quartiles})),
        )

    def measure(self, predictions: Predictions, weights: Array) -> dict[str, Array]:
        patients = predictions.patients
        times, events = patients.targets.T
        risks = predictions.scores[..., 0]
        return {"c_index": concordance(risks, times, events > 0, weights, patients.folds)}

    def sample_size(self, metric: str, patients: Patients) -> int:
        return int(patients.targets[:, 1].sum())

    def answer(self, predictions: Predictions, row: int, draw: int) -> dict[str, Any]:
        return {
            "risk": float(predictions.scores[row, draw, 0]),
            "risk_group": RISK_GROUPS[predictions.calls[row, draw]],
            "image_risk": float(predictions.image_alone.scores[row, draw, 0]),
        }

    def further_columns(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        return {f"survival_{time}": share for time, share in answer.get("survival", {}).items()}

    def read_answers(self, file: Table) -> tuple[Array, Array, Array]:
        targets = np.column_stack([file.numbers("time"), file.numbers("event")])
        return targets, file.numbers("risk")[:, None], np.zeros(len(file), int)

    def describe(self, targets: Array) -> str:
        low, middle, high = np.quantile(targets[:, 0], (0, 0.5, 1))
        return f"times from {low:.4g} to {high:.4g}, with a median of {middle:.4g}"

    def charts(self, groups: Mapping[str, Predictions]) -> list[Chart]:
        from matplotlib.ticker import MaxNLocator

        charts = []
        for title, group in groups.items():
            times, events = group.patients.targets.T
            members = {
                f"{name} risk": rows
                for place, name in enumerate(RISK_GROUPS)
                if (rows := group.calls[:, 0] == place).any()
            }
            ticks = [t for t in MaxNLocator(5).tick_values(0, times.max()) if 0 <= t <= times.max()]
            charts.append(
                Chart(
                    f"Kaplan–Meier curves by risk group, with numbers at risk ({title.lower()}).",
                    "Time",
                    "Share without the event",
                    {
                        name: kaplan_meier(times[rows], events[rows])
                        for name, rows in members.items()
                    },
                    "steps",
                    below={
                        t: [int((times[rows] >= t).sum()) for rows in members.values()]
                        for t in ticks
                    },
                )
            )
        return charts
