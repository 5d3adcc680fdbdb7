"""The report of one search."""

from collections import defaultdict
from collections.abc import Mapping

from eigenslide.training.evaluation.scores import Scores
from eigenslide.training.model import TrainedModel
from eigenslide.training.model_card import input_of
from eigenslide.training.problem import Problem
from eigenslide.training.reports.curves import curves
from eigenslide.training.reports.examples import examples
from eigenslide.training.reports.maps import maps
from eigenslide.training.reports.page import Grid, render
from eigenslide.training.reports.rivals import Rivals
from eigenslide.training.results import Findings, Sheet
from eigenslide.training.search.ledger import Ledger

_BY_HOSPITAL = {"auroc": "AUROC", "sensitivity": "Sensitivity", "specificity": "Specificity"}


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
