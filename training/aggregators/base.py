"""The interface that every aggregator, ours or a user's, implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import Any, ClassVar, Literal

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.settings import validated
from eigenslide.training.aggregators.summaries import Summary
from eigenslide.training.tasks.base import Task

Bags = Sequence[Sequence[Array]]
"""For each patient, one or more summaries. Several are alternative sub-bags of that patient.

Both levels may be lazy and larger than memory. Summaries may be read-only, and fp16 or fp32.
"""

Takes = Literal["features", "probabilities", "pixels"]

FIRST_NETWORK_FAMILY = 2
_S_PER_VALUE = 1e-7


class Aggregator[S](ABC):
    """One configuration of a model from a summary to scores, such as class probabilities."""

    name: ClassVar[str]
    Settings: ClassVar[type[Any]]
    """A `@settings` dataclass in which every field has a default."""
    grid: ClassVar[Mapping[str, Sequence[object]]] = {}
    """The values that a search tries unless told otherwise, by setting."""
    hospital_grid: ClassVar[Mapping[str, Sequence[object]]] = {}
    """More of them, for a model that is meant for other hospitals than its own."""
    quick_grid: ClassVar[Mapping[str, Sequence[object]]] = {}
    """What takes their place in the default search, where the user has named no aggregator."""
    takes: ClassVar[Takes] = "features"
    tasks: ClassVar[Set[str] | None] = {"classification"}
    """The tasks that it can learn. None stands for any."""

    def __init__(self, settings: S, *, width: int, task: Task) -> None:
        if self.tasks is not None and task.name not in self.tasks:
            raise InputError(f"aggregator {self.name!r} can't learn {task.name}; try 'mean'")
        self.settings, self.width, self.task = settings, width, task
        self.n_classes = task.n_scores
        self.hospitals: Array | None = None
        """Before `fit`, a search puts each training patient's hospital here, if it knows them."""
        if self.takes == "probabilities" and width not in (task.n_scores, task.n_outputs):
            raise InputError(
                f"aggregator {self.name!r} needs tile probabilities of {task.n_scores} classes, "
                f"but these tiles hold {width:,} values each; for vectors, choose one like 'mean'"
            )

    @classmethod
    def search_space(cls, given: Set[str], task: Task) -> Mapping[str, Sequence[object]]:
        """The grid, for a user who gives values for these settings."""
        return cls.grid

    @classmethod
    def configure(cls, values: Mapping[str, object]) -> S:
        """Settings from values that may be text, or an `InputError` that names the wrong ones."""
        try:
            configured: S = validated(cls.Settings, **values)
        except InputError as error:
            raise InputError(f"aggregator {cls.name!r}: {error}") from None
        return configured

    @classmethod
    def completed(cls, settings: S, *, width: int) -> Sequence[S]:
        """What a search tries for these settings, if they leave open what the tiles decide."""
        return [settings]

    @property
    @abstractmethod
    def summary(self) -> Summary:
        """What `fit` and `predict` take for a bag. They accept any summary that serves it."""

    @property
    def complexity(self) -> tuple[float, ...]:
        """Orders configurations, of any aggregators, from the simplest: the lower wins a tie.

        The first number is the family: 0 a fixed rule, 1 a classical model, 2 a network on
        a summary, 3 a network on tiles, 4 anything else.
        """
        return (4,)

    @property
    def warm_up_summary(self) -> Summary | None:
        """For a network on tiles: what else it learns from, before the tiles themselves."""
        return None

    @property
    def sample_size(self) -> int | None:
        """For a network on tiles: how many a step takes, so that a search reads only those."""
        return None

    def fit_seconds(self, patients: int, tiles: float, draws: int) -> float:
        """A rough guess for one core, from which a search decides whether Ray is worth starting."""
        if self.complexity[0] >= FIRST_NETWORK_FAMILY:
            return math.inf
        return patients * draws * self.width * _S_PER_VALUE

    @abstractmethod
    def fit(self, bags: Bags, labels: Array, *, seed: int, device: str = "cpu") -> None:
        """Learn afresh. A patient weighs the same however many summaries it has.

        `labels` are the task's targets: for classes, numbers from 0, and of two 1 is positive.
        """

    @abstractmethod
    def predict(self, summaries: Sequence[Array]) -> Array:
        """(len(summaries), scores). For classes, their probabilities."""

    @abstractmethod
    def tile_scores(self, features: Array, *, class_index: int = 1) -> Array:
        """Each tile's evidence for a class, (N,), from the bag's (N, D) tiles. Higher is more."""

    def tile_view(self, features: Array, summary: Array) -> Array:
        """What `explain` takes for each tile. It uses no weights, so the fold models share it."""
        return features

    def explain(self, summary: Array, view: Array, *, class_index: int) -> tuple[Array, Array]:
        """One bag's scores and its tiles'. Override it where one pass gives both."""
        return self.predict([summary])[0], self.tile_scores(view, class_index=class_index)

    @abstractmethod
    def state(self) -> dict[str, Array]:
        """Everything that `fit` learned, as contiguous arrays that safetensors can hold."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Array]) -> None:
        """Take the `state` of an aggregator with the same settings, width and task."""
