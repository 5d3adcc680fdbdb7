"""The verb `compare`."""

from pathlib import Path

from eigenslide.core.errors import InputError
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.core.tables import read_table
from eigenslide.training.evaluation.predictions import (
    compare_folds,
    read_predictions,
    require_comparable,
    task_of_files,
)
from eigenslide.training.registry.models import (
    RecordedPredictions,
    is_registered,
    recorded_predictions,
)
from eigenslide.training.settings import CompareSettings
from eigenslide.training.tasks.metrics import Difference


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
    first, second = both = [
        _recorded(each, workspace) for each in (settings.first, settings.second)
    ]
    held_out = all(each.held_out is not None for each in both)
    files = [
        (file, each.task)
        for each in both
        if (file := each.held_out if held_out else each.out_of_fold) is not None
    ]
    if len(files) < 2:
        raise InputError("a model without a test split can only be compared with another model")
    task = task_of_files(files, positive=settings.positive)
    a, b = (
        read_predictions(file, task, None if held_out else each.folds)
        for (file, _), each in zip(files, both, strict=True)
    )
    require_comparable(a, b)
    tests, notes = task.compare(a, b), []
    if not held_out:
        notes.append("out-of-fold scores flatter each search's winner; a test split would not")
    if first.out_of_fold is None or second.out_of_fold is None:
        notes.append("the paired t-test is over folds, which a file of scores doesn't have")
    elif first.folds != second.folds:
        notes.append("the paired t-test needs both models tuned on the same folds")
    elif len({*first.folds.values()} - {""}) < 2:
        notes.append("the paired t-test needs two folds or more, and a val split is one")
    else:
        one, other = (
            read_predictions(f, task, first.folds) for f in (first.out_of_fold, second.out_of_fold)
        )
        tests.append(compare_folds(task, one, other, task.main_metric()))
    return Comparison(
        first=settings.first,
        second=settings.second,
        patients=len(a),
        scored_on="held-out patients" if held_out else "out-of-fold scores",
        tests=tests,
        notes=notes,
    )


def _recorded(location: str, workspace: Workspace) -> RecordedPredictions:
    if is_registered(location):
        return recorded_predictions(location, workspace)
    if Path(location).is_dir():
        raise InputError(
            f"{location!r} is a folder; give models:/NAME/VERSION, or run `evaluate --out` "
            "with the model and give that file"
        )
    return RecordedPredictions(read_table(location, wanted=["patient_id", "label"]))
