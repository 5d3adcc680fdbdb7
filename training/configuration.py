"""An aggregator and its settings, as plain data."""

from typing import Any

from eigenslide.store.recipe import Frozen
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.registry import aggregator_class


class Configuration(Frozen):
    aggregator: str
    settings: dict[str, Any]

    def build(self, width: int, n_classes: int) -> Aggregator[Any]:
        """An aggregator that is yet to be fitted."""
        kind = aggregator_class(self.aggregator)
        return kind(kind.configure(self.settings), width=width, n_classes=n_classes)
