"""Finding an aggregator by name, without importing the others, and its settings as plain data."""

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from pydantic import Field

from eigenslide.core.errors import InputError
from eigenslide.core.settings import Frozen
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.tasks.base import Task

ENTRY_POINT_GROUP = "eigenslide.aggregators"

DEFAULTS = {
    "features": ("mean", "anchored", "cimil", "rare"),
    "probabilities": ("counting", "averaging", "mag"),
    "pixels": ("idh1",),
}
"""What is searched unless the user says, by what the feature set holds."""

BUILT_IN = {
    "mean": "pooling:MeanPooling",
    "max": "pooling:MaxPooling",
    "cimil": "eigenvectors:Cimil",
    "anchored": "eigenvectors:Anchored",
    "rare": "rare:Rare",
    "abmil": "abmil:Abmil",
    "clam": "abmil:Clam",
    "dsmil": "top_tiles:Dsmil",
    "transmil": "transmil:Transmil",
    "varmil": "abmil:Varmil",
    "chowder": "top_tiles:Chowder",
    "idh1": "idh1:Idh1",
    "counting": "rules:Counting",
    "averaging": "rules:Averaging",
    "mag": "mag:Mag",
    "constant": "rules:Constant",
}


def aggregator_class(name: str) -> type[Aggregator[Any]]:
    """One of ours, one that an installed package declares, or any given as `module:Class`."""
    path = _import_path(name)
    try:
        found = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"aggregator {name!r} can't be imported ({error}); check the name, and install its "
            "package wherever eigenslide runs"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Aggregator)):
        raise InputError(
            f"{name!r} is not an aggregator; subclass {Aggregator.__module__}.Aggregator"
        )
    if "__main__" in (found.__module__, path.partition(":")[0]):
        raise InputError(
            f"aggregator {name!r} belongs to the running script or notebook, which neither Ray's "
            "workers nor a later `predict` can import; move it to a module of its own, such as "
            f"lab_models.py, and name it lab_models:{found.__name__}"
        )
    missing = {
        *found.__abstractmethods__,
        *(a for a in ("name", "Settings") if not hasattr(found, a)),
    }
    if missing:
        raise InputError(f"aggregator {name!r} is incomplete; define {', '.join(sorted(missing))}")
    return found


def _import_path(name: str) -> str:
    if name in BUILT_IN:
        return f"{__package__}.{BUILT_IN[name]}"
    if ":" in name:
        return name
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed:
        raise InputError(
            f"there is no aggregator {name!r}; choose from {', '.join([*BUILT_IN, *installed])}, "
            "or give your own as module:Class"
        )
    return installed[name]


class Configuration(Frozen):
    aggregator: str
    settings: dict[str, Any]
    features: str = Field("", exclude=True)
    """In a search, the feature set that it reads."""

    def __hash__(self) -> int:
        return hash((self.features, self.aggregator, str(list(self.settings.values()))))

    @property
    def race(self) -> tuple[str, str]:
        """What it shares with the configurations that it is stopped early against."""
        return self.aggregator, self.features

    def build(self, width: int, task: Task) -> Aggregator[Any]:
        """An aggregator that is yet to be fitted."""
        kind = aggregator_class(self.aggregator)
        return kind(kind.configure(self.settings), width=width, task=task)
