"""The report of one search."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from eigenslide.core.arrays import Array
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.data.cohort import NO_FOLD
from eigenslide.training.evaluation.scores import Scores, defined, shown
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.registry.models import input_of
from eigenslide.training.reports.figures import curves, examples, maps
from eigenslide.training.reports.page import COLOURS, Grid, Picture, chart, lines, render
from eigenslide.training.tasks.decision import DecisionRule
from eigenslide.training.tasks.metrics import Patients, delong, mcnemar, measure, paired_t_test
from eigenslide.training.tuning.fits import Ledger
from eigenslide.training.tuning.results import Findings, Sheet, Trial
from eigenslide.training.tuning.spec import Problem

_MEASURES = {"F1": "f1", "kappa": "kappa"}
_AXES = {"eigenvectors": "eigenvector count", "smoothing": "label smoothing"}

_BY_HOSPITAL = {"auroc": "AUROC", "sensitivity": "Sensitivity", "specificity": "Specificity"}


@dataclass(frozen=True)
class Rival:
    trial: Trial
    own: Array
    """Out-of-fold probabilities, (patients, draws, classes)."""
    right: Array
    """Whether each patient's first draw was called rightly."""
    measures: dict[str, float]


class Rivals:
    def __init__(self, problem: Problem, ledger: Ledger, findings: Findings) -> None:
        job = problem.job
        self._rule, self._findings = problem.rule, findings
        self._patients: Patients = problem.seen.patients(job.folds).take(job.folds != NO_FOLD)
        self._rivals = []
        for trial in findings.leaderboard:
            if trial.state == "complete":
                index = job.configurations.index(_configuration(trial))
                self._rivals.append(self._judged(trial, ledger.out_of_fold(index), self._rule))
        won = _configuration(findings.winner)
        self._winner = next(r for r in self._rivals if _configuration(r.trial) == won)

    def leaderboard(self) -> Grid:
        headers = (
            "Configuration",
            "AUROC",
            "F1",
            "Kappa",
            "p, DeLong",
            "p, paired t",
            "p, McNemar",
        )
        rows: list[Sequence[object]] = [self._row(rival) for rival in self._rivals]
        rows += [
            (trial.label, f"{trial.state} {trial.reason}", *[""] * (len(headers) - 2))
            for trial in self._findings.leaderboard
            if trial.state != "complete"
        ]
        return Grid(headers, rows)

    def sweeps(self) -> Iterator[Picture]:
        """F1 and kappa against each number that the search varied."""
        by_setting: dict[str, dict[str, list[tuple[float, Rival]]]] = defaultdict(dict)
        for rival in self._rivals:
            for name in rival.trial.searched:
                if isinstance(value := rival.trial.settings[name], int | float):
                    by_setting[name].setdefault(rival.trial.aggregator, []).append((value, rival))
        for name in sorted(by_setting, key=lambda name: (name not in _AXES, name)):
            axis = _AXES.get(name, name)
            caption = f"F1 and kappa against {axis}, averaged over the other settings."
            yield chart(partial(_draw_sweep, by_setting[name]), caption, x=axis)
        winner = self._winner
        betas = [
            (prior.otherwise[1], self._judged(winner.trial, winner.own, rule))
            for prior in self._rule.priors
            if prior and prior.sides and prior.kind == "factors"
            for rule in [replace(self._rule, priors=(prior,))]
        ]
        if len(betas) > 1:
            draw = partial(_draw_sweep, {winner.trial.aggregator: betas})
            yield chart(draw, "The winner's F1 and kappa against the side prior's β.", x="β")

    def _judged(self, trial: Trial, own: Array, rule: DecisionRule) -> Rival:
        patients, once = self._patients, np.ones(len(self._patients))
        calls, _ = rule.fit(own, patients, once).apply(own, patients)
        measured = measure(calls, patients, once[None])
        measures = {title: float(measured[name][0]) for title, name in _MEASURES.items()}
        return Rival(trial, own, calls.predictions[:, 0] == patients.labels, measures)

    def _row(self, rival: Rival) -> Sequence[object]:
        winner, trial = self._winner, rival.trial
        scores = [trial.selection_auroc, *map(defined, rival.measures.values())]
        cells = [trial.label, *(shown(score, digits=3) for score in scores)]
        if rival is winner:
            return [*cells, "winner", "", ""]
        positive, binary = self._patients.labels == 1, rival.own.shape[-1] == 2
        folds = (np.array(each.trial.fold_aurocs, float).tolist() for each in (rival, winner))
        both = rival.own[..., 1], winner.own[..., 1]
        p_values = (
            delong(positive, both, (self._patients.folds,) * 2) if binary else None,
            paired_t_test(*folds),
            mcnemar(rival.right, winner.right),
        )
        return [*cells, *("–" if p is None else f"{p:.2g}" for p in p_values)]


def _configuration(trial: Trial) -> Configuration:
    return Configuration(aggregator=trial.aggregator, settings=trial.settings)


def _draw_sweep(points: dict[str, list[tuple[float, Rival]]], axes: Axes) -> None:
    ticks = sorted({value for pairs in points.values() for value, _ in pairs})
    for number, (aggregator, pairs) in enumerate(points.items()):
        values = sorted({value for value, _ in pairs})
        places = np.searchsorted(ticks, values)
        for measured, dashes in zip(_MEASURES, ("-", "--"), strict=True):
            means = [np.mean([r.measures[measured] for v, r in pairs if v == at]) for at in values]
            series = {f"{aggregator}, {measured}": (places, np.array(means))}
            colour = COLOURS[number % len(COLOURS)]
            lines(series, axes, color=colour, linestyle=dashes, marker="o", markersize=4)
    axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
    axes.set_ylim(min(0, axes.get_ylim()[0]), 1.02)


def search_report(
    problem: Problem,
    ledger: Ledger,
    model: TrainedModel,
    findings: Findings,
    sheets: Mapping[str, Sheet],
) -> bytes:
    features, rivals = problem.job.features, Rivals(problem, ledger, findings)
    groups: dict[str, Scores] = {"Expected on new patients": findings.cv}
    scored = {"Out of fold": sheets["out_of_fold"]}
    sample, calls = problem.seen, sheets["out_of_fold"]
    if findings.test:
        groups["Test split"] = findings.test
        scored["Test split"] = sheets.get("test_sub_bags", sheets["test"])
        sample, calls = problem.test, sheets["test"]
    fold_of = dict(zip(problem.seen.cohort.patient_ids, problem.job.folds.tolist(), strict=True))
    excluded = defaultdict(list)
    for patient_id, reason in sorted(findings.excluded.items()):
        excluded[reason].append(patient_id)
    return render(
        "search.html",
        model=model,
        input=input_of(model.recipe),
        findings=findings,
        groups=groups,
        bars=_against_shortcuts(findings.cv),
        leaderboard=rivals.leaderboard(),
        sweeps=list(rivals.sweeps()),
        curves=curves(scored, model.classes, fold_of),
        hospitals={
            title: _hospitals(scores)
            for title, scores in zip(scored, groups.values(), strict=True)
            if scores.hospitals
        },
        maps=maps(features, problem.seen, seed=problem.job.seed),
        examples=examples(model, features, sample, calls),
        excluded=excluded,
    )


def _against_shortcuts(cv: Scores) -> list[tuple[str, float | None, bool]]:
    """Each AUROC, and whether it comes from the tissue."""
    image = [("Image alone", cv.without_prior.auroc, True)] if cv.without_prior else []
    alone = [(f"{name.replace('_', ' ').capitalize()} alone", v, False) for name, v in cv.shortcuts]
    return [("This model", cv.auroc, True), *image, *alone]


def _hospitals(scores: Scores) -> Grid:
    largest_first = sorted(scores.hospitals.items(), key=lambda item: -item[1].patients)
    return Grid(
        ("Hospital", "Patients", *_BY_HOSPITAL.values()),
        [(name, each.patients, *map(each.shown, _BY_HOSPITAL)) for name, each in largest_first],
    )
