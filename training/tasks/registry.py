"""Finding a task by name."""

from pkgutil import resolve_name

from eigenslide.core.errors import InputError
from eigenslide.training.tasks.base import Task

DEFAULT_TASK = "classification"
"""Also that of a model, a version or a file of predictions that names none."""

TASKS = {
    "classification": "eigenslide.training.tasks.classification:Classification",
}


def task_class(name: str | None) -> type[Task]:
    if (path := TASKS.get(name or DEFAULT_TASK)) is None:
        raise InputError(f"there is no task {name!r}; choose from {', '.join(TASKS)}")
    found: type[Task] = resolve_name(path)
    return found
