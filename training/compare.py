"""The verb `compare`."""

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.training.evaluation.score_files import (
    Evidence,
    ScoreSheet,
    evidence_of,
    require_comparable,
)
from eigenslide.training.evaluation.scores import defined
from eigenslide.training.settings import CompareSettings
from eigenslide.training.tasks.metrics import auroc, delong, mcnemar, paired_t_test


class Difference(Frozen):
    test: str
    measure: str
    first: float | None
    second: float | None
    p_value: float | None


class Comparison(Frozen):
    first: str
    second: str
    patients: int
    scored_on: str
    tests: list[Difference]
    notes: list[str]


@verb(CompareSettings)
def compare(settings: CompareSettings) -> Comparison:
    """Test whether two models differ on the same patients."""
    workspace = Workspace.of(settings)
    first, second = (evidence_of(each, workspace) for each in (settings.first, settings.second))
    held_out = first.held_out is not None and second.held_out is not None
    a, b = ((each.held_out if held_out else each.out_of_fold) for each in (first, second))
    if a is None or b is None:
        raise InputError("a model without a test split can only be compared with another model")
    require_comparable(a, b)
    positive = _positive_class(settings.positive, [(a, first.classes), (b, second.classes)])
    folds = (_folds(a, None if held_out else first), _folds(b, None if held_out else second))
    tests, notes = _on_patients(a, b, positive, folds), []
    if not held_out:
        notes.append("out-of-fold scores flatter each search's winner; a test split would not")
    if not (first.folds and second.folds):
        notes.append("the paired t-test is over folds, which a file of scores doesn't have")
    elif not positive:
        notes.append("the paired t-test needs two classes")
    elif first.folds != second.folds:
        notes.append("the paired t-test needs both models tuned on the same folds")
    elif len({*first.folds.values()} - {""}) < 2:
        notes.append("the paired t-test needs two folds or more, and a val split is one")
    else:
        by_fold = np.array([_fold_aurocs(each, positive) for each in (first, second)])
        means = by_fold[:, ~np.isnan(by_fold).any(axis=0)].mean(axis=1)
        tests.append(
            Difference(
                test="paired t",
                measure="AUROC over folds",
                first=means[0],
                second=means[1],
                p_value=paired_t_test(*by_fold),
            )
        )
    return Comparison(
        first=settings.first,
        second=settings.second,
        patients=len(a.patient_ids),
        scored_on="held-out patients" if held_out else "out-of-fold scores",
        tests=tests,
        notes=notes,
    )


def _folds(scores: ScoreSheet, evidence: Evidence | None) -> Array:
    """Which model scored each patient: one for them all, or that of its fold."""
    fold_of = evidence.folds if evidence and evidence.folds else {}
    return np.unique([fold_of.get(p, "") for p in scores.patient_ids], return_inverse=True)[1]


def _on_patients(
    a: ScoreSheet, b: ScoreSheet, positive: str | None, folds: tuple[Array, Array]
) -> list[Difference]:
    # McNemar's test counts each patient once, so of several sub-bags it takes the first.
    right_a, right_b = (each.predictions[:, 0] == each.labels for each in (a, b))
    tests = [
        Difference(
            test="McNemar",
            measure="accuracy",
            first=right_a.mean(),
            second=right_b.mean(),
            p_value=mcnemar(right_a, right_b),
        )
    ]
    if positive:
        members = a.labels == positive
        tests.append(
            Difference(
                test="DeLong",
                measure="AUROC",
                first=defined(_auroc(a.probabilities, members, folds[0])),
                second=defined(_auroc(b.probabilities, members, folds[1])),
                p_value=delong(members, (a.probabilities, b.probabilities), folds),
            )
        )
    return tests


def _auroc(scores: Array, positive: Array, folds: Array) -> float:
    return float(auroc(scores, positive, np.ones((1, len(positive))), folds)[0])


def _fold_aurocs(evidence: Evidence, positive: str) -> Array:
    calls = evidence.out_of_fold
    assert calls is not None
    folds = _folds(calls, evidence)
    return auroc(
        calls.probabilities, calls.labels == positive, folds == np.unique(folds)[:, None], folds
    )


def _positive_class(
    named: str | None, both: list[tuple[ScoreSheet, tuple[str, ...]]]
) -> str | None:
    """The class whose probability the sheets hold. None past two classes, where it varies."""
    labels = sorted({*both[0][0].labels.tolist()})
    if len(labels) > 2 or any(calls.by_class for calls, _ in both):
        return None
    shown = {
        classes[1] if classes else str(calls.predictions.flat[calls.probabilities.argmax()])
        for calls, classes in both
        if classes or len(np.unique(calls.predictions)) == 2
    }
    if len(shown) > 1:
        raise InputError(
            f"the two give probabilities of different classes, {some_of(sorted(shown))}; "
            "tune both with the same --positive"
        )
    if shown and named not in (None, *shown):
        raise InputError(f"the probabilities are those of {some_of(shown)}; omit --positive")
    if not shown and named not in labels:
        raise InputError(f"pass --positive with the positive class, one of {some_of(labels)}")
    return next(iter(shown), named)
