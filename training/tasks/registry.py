"""Finding a task by name."""

from pkgutil import resolve_name

from eigenslide.core.errors import InputError
from eigenslide.training.cohorts.patients import PatientTable
from eigenslide.training.cohorts.settings import TargetSettings
from eigenslide.training.tasks.base import Labels, Task

DEFAULT_TASK = "classification"
"""Also that of a model, a version or a file of predictions that names none."""

TASKS = {
    "survival": "eigenslide.training.tasks.survival:Survival",
    "regression": "eigenslide.training.tasks.regression:Regression",
    "classification": "eigenslide.training.tasks.classification:Classification",
}


def task_class(name: str | None) -> type[Task]:
    if (path := TASKS.get(name or DEFAULT_TASK)) is None:
        raise InputError(f"there is no task {name!r}; choose from {', '.join(TASKS)}")
    found: type[Task] = resolve_name(path)
    return found


def read_labels(table: PatientTable, settings: TargetSettings) -> Labels:
    """By the task that the user names, or else by the first that suits the table."""
    suited = (name for name in TASKS if task_class(name).suits(table, settings))
    return task_class(settings.task or next(suited, None)).read_labels(table, settings)
