"""The report of one search."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from eigenslide.core.arrays import Array
from eigenslide.training.evaluation.predictions import compare_folds
from eigenslide.training.evaluation.scores import Scores, shown
from eigenslide.training.registry.model_card import input_of
from eigenslide.training.reports.figures import examples, maps
from eigenslide.training.reports.page import (
    COLOURS,
    Grid,
    Picture,
    chart,
    lines,
    picture_of,
    render,
)
from eigenslide.training.tasks.base import DecisionRule, Task
from eigenslide.training.tasks.metrics import Difference, defined
from eigenslide.training.tasks.predictions import Predictions
from eigenslide.training.tuning.results import LeaderboardRow, SearchResult

_MAX_TICKS = 8
_AXES = {"eigenvectors": "eigenvector count", "smoothing": "label smoothing"}


def search_report(result: SearchResult) -> bytes:
    spec, summary, model, test = result.spec, result.summary, result.model, result.test
    groups, scored = {"Expected on new patients": summary.cv}, {"Out of fold": result.out_of_fold}
    pictured = result.input.train, result.out_of_fold
    if test:
        groups["Test split"], scored["Test split"] = test.scores, test.judged
        pictured = test.dataset, test.whole_bags
    excluded = defaultdict(list)
    for patient_id, reason in sorted(summary.excluded.items()):
        excluded[reason].append(patient_id)
    leaderboard = Leaderboard(result)
    return render(
        "search.html",
        model=model,
        task=spec.task,
        input=input_of(model.recipe),
        summary=summary,
        groups=groups,
        bars=_against_shortcuts(summary.cv),
        leaderboard=leaderboard.table(),
        sweeps=list(leaderboard.sweeps()),
        curves=list(map(picture_of, spec.task.charts(scored))),
        hospitals={
            title: _hospitals(spec.task, scores)
            for title, scores in zip(scored, groups.values(), strict=True)
            if scores.hospitals
        },
        maps=maps(result.input.features, result.input.train, seed=spec.seed),
        examples=examples(model, result.input.features, *pictured),
        excluded=excluded,
    )


def _against_shortcuts(cv: Scores) -> list[tuple[str, float | None, bool]]:
    """Each score, and whether it comes from the tissue."""
    image = [
        (title, part.main, title == "Image alone")
        for title, part in cv.parts().items()
        if part is not cv
    ]
    alone = [
        (f"{name.replace('_', ' ').capitalize()} alone", score, False)
        for name, score in cv.shortcuts
        if score is not None or name != "prior"
    ]
    return [("This model", cv.main, True), *image, *alone]


def _hospitals(task: Task, scores: Scores) -> Grid:
    names = task.main_metric(), *task.hospital_metrics
    largest_first = sorted(scores.hospitals.items(), key=lambda item: -item[1].patients)
    return Grid(
        ("Hospital", "Patients", *(task.metrics[name].title for name in names)),
        [(name, each.patients, *map(each.shown, names)) for name, each in largest_first],
    )


class Candidate(NamedTuple):
    row: LeaderboardRow
    predictions: Predictions
    measured: dict[str, float]
    """The task's leaderboard metrics, or else its main one, by title."""


class Leaderboard:
    """The configurations that a search finished, beside its winner."""

    def __init__(self, result: SearchResult) -> None:
        self._result, self._task = result, result.spec.task
        rows = result.summary.leaderboard
        self._candidates = [
            self._judged(r, result.spec.rule) for r in rows if r.state == "complete"
        ]
        self._unfailed = [row for row in rows if row.state != "failed"]
        won = result.summary.winner.configuration
        self._winner = next(c for c in self._candidates if c.row.configuration == won)

    def table(self) -> Grid:
        task, winner = self._task, self._winner
        tests = [test.test for test in self._tests(winner)]
        titles = [task.metrics[name].title for name in task.leaderboard_metrics]
        rows: list[Sequence[object]] = []
        for each in self._candidates:
            scores = [each.row.selection_score, *(defined(each.measured[t]) for t in titles)]
            p_values = ["winner", *[""] * (len(tests) - 1)]
            if each is not winner:
                p_values = [
                    "–" if t.p_value is None else f"{t.p_value:.2g}" for t in self._tests(each)
                ]
            rows.append([each.row.label, *(shown(s, digits=3) for s in scores), *p_values])
        rows += [
            (row.label, f"{row.state} {row.reason}", *[""] * (len(titles) + len(tests)))
            for row in self._result.summary.leaderboard
            if row.state != "complete"
        ]
        return Grid(
            ("Configuration", task.main_title(), *titles, *(f"p, {t}" for t in tests)), rows
        )

    def sweeps(self) -> Iterator[Picture]:
        """The metrics against each number that the search varied."""
        by_setting: dict[str, dict[str, list[tuple[float, Candidate]]]] = defaultdict(dict)
        shared: dict[str, Array] = {}
        for row in self._unfailed:
            fitted = ~np.isnan(self._result.candidates[row.configuration][:, 0, 0])
            shared[row.aggregator] = fitted & shared.get(row.aggregator, True)
        rule, judged = self._result.spec.rule, {c.row.configuration: c for c in self._candidates}
        for row in self._unfailed:
            rows = shared[row.aggregator]
            each = judged[row.configuration] if rows.all() else self._judged(row, rule, rows)
            for name in each.row.searched:
                if isinstance(value := each.row.settings.get(name), int | float):
                    by_setting[name].setdefault(each.row.aggregator, []).append((value, each))
        metrics, winner = " and ".join(self._winner.measured), self._winner.row
        for name in sorted(by_setting, key=lambda name: (name not in _AXES, name)):
            axis = _AXES.get(name, name)
            caption = f"{metrics} against {axis}, averaged over the other settings."
            if not all(shared[aggregator].all() for aggregator in by_setting[name]):
                caption += " Where some were stopped early, only the folds that all had count."
            yield chart(partial(_draw_sweep, by_setting[name]), caption, x=axis)
        betas = [
            (prior.otherwise[1], self._judged(winner, replace(rule, priors=(prior,))))
            for prior in rule.priors
            if prior and prior.sides and prior.kind == "factors"
        ]
        if len(betas) > 1:
            draw = partial(_draw_sweep, {winner.aggregator: betas})
            yield chart(draw, f"The winner's {metrics} against the side prior's β.", x="β")

    def _judged(
        self, row: LeaderboardRow, rule: DecisionRule, rows: Array | None = None
    ) -> Candidate:
        """On some of the validated patients, or on all."""
        spec, task = self._result.spec, self._task
        rows = np.arange(len(spec.validated)) if rows is None else rows
        patients = spec.validated.take(rows)
        scores = self._result.candidates[row.configuration][rows]
        predictions = task.fit_decision(rule, scores, patients, patients.once()[0]).apply(
            scores, patients
        )
        measured = task.measure(predictions, patients.once())
        names = task.leaderboard_metrics or (task.main_metric(),)
        # The tests rank the aggregator's own scores, as the search did.
        return Candidate(
            row,
            replace(predictions, scores=scores),
            {task.metrics[name].title: float(measured[name][0]) for name in names},
        )

    def _tests(self, candidate: Candidate) -> list[Difference]:
        task, both = self._task, (candidate.predictions, self._winner.predictions)
        return [*task.compare(*both), compare_folds(task, *both, task.main_metric())]


def _draw_sweep(points: dict[str, list[tuple[float, Candidate]]], axes: Axes) -> None:
    ticks = sorted({value for pairs in points.values() for value, _ in pairs})
    for number, (aggregator, pairs) in enumerate(points.items()):
        values = sorted({value for value, _ in pairs})
        places = np.searchsorted(ticks, values)
        for metric, dashes in zip(pairs[0][1].measured, ("-", "--"), strict=False):
            means = [np.mean([c.measured[metric] for v, c in pairs if v == at]) for at in values]
            series = {f"{aggregator}, {metric}": (places, np.array(means))}
            colour = COLOURS[number % len(COLOURS)]
            lines(series, axes, color=colour, linestyle=dashes, marker="o", markersize=4)
    axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
    axes.locator_params("x", nbins=_MAX_TICKS)
    axes.set_ylim(min(0, axes.get_ylim()[0]), 1.02)
