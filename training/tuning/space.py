"""The configurations that a search may try."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from eigenslide.core.errors import InputError
from eigenslide.store.recipe import Recipe
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.registry import DEFAULTS, Configuration, aggregator_class
from eigenslide.training.tasks.base import Task

MAX_CONFIGURATIONS = 5000


def configurations(
    names: Sequence[str], chosen: Mapping[str, object], recipe: Recipe, task: Task
) -> list[Configuration]:
    """Each aggregator's grid, with `chosen` values in place of its own, from the simplest."""
    kinds = {name: aggregator_class(name) for name in names or DEFAULTS[recipe.holds]}
    _refuse_mismatches(kinds, recipe)
    grids = _grids(kinds, chosen, task)
    count = sum(math.prod(map(len, grid.values())) for grid in grids.values())
    if count > MAX_CONFIGURATIONS:
        raise InputError(
            f"these settings make {count:,} configurations, and the limit is "
            f"{MAX_CONFIGURATIONS:,}; give --set fewer values"
        )
    found = {}
    for name, grid in grids.items():
        for values in itertools.product(*grid.values()):
            settings = kinds[name].configure(dict(zip(grid, values, strict=True)))
            for whole in kinds[name].completed(settings, width=recipe.fold_width):
                configuration = Configuration(aggregator=name, settings=asdict(whole))
                found[configuration.model_dump_json()] = configuration
    return sorted(found.values(), key=lambda c: c.build(recipe.fold_width, task).complexity)


def varied(configurations: Sequence[Configuration], aggregator: str) -> dict[str, list[Any]]:
    """The settings that differ among one aggregator's configurations, with their values."""
    seen: dict[str, list[Any]] = {}
    for configuration in configurations:
        if configuration.aggregator == aggregator:
            for name, value in configuration.settings.items():
                if value not in seen.setdefault(name, []):
                    seen[name].append(value)
    return {name: values for name, values in seen.items() if len(values) > 1}


def _refuse_mismatches(kinds: Mapping[str, type[Aggregator[Any]]], recipe: Recipe) -> None:
    for name, kind in kinds.items():
        if kind.takes != recipe.holds and "pixels" in (kind.takes, recipe.holds):
            fix = (
                "embed with --encoder pixels"
                if kind.takes == "pixels"
                else "use --aggregator idh1, or embed with another encoder"
            )
            raise InputError(
                f"aggregator {name!r} needs {kind.takes}, but the feature set holds "
                f"{recipe.holds}; {fix}"
            )


def _grids(
    kinds: Mapping[str, type[Aggregator[Any]]], chosen: Mapping[str, object], task: Task
) -> dict[str, dict[str, Sequence[object]]]:
    given: dict[str, dict[str, Sequence[object]]] = {name: {} for name in kinds}
    known = {name: [field.name for field in fields(kind.Settings)] for name, kind in kinds.items()}
    # `abmil.epochs` comes after, and so outranks, a bare `epochs`.
    for key in sorted(chosen, key=lambda key: "." in key):
        owner, _, setting = key.rpartition(".")
        takers = [name for name in kinds if setting in known[name] and owner in ("", name)]
        if not takers:
            has = "; ".join(f"{name} has {', '.join(own) or 'none'}" for name, own in known.items())
            raise InputError(f"--set names {key!r}, which no searched aggregator has: {has}")
        for name in takers:
            given[name][setting] = _values(key, chosen[key])
    return {
        name: {**kinds[name].search_space(own.keys(), task), **own} for name, own in given.items()
    }


def _values(key: str, given: object) -> Sequence[object]:
    if isinstance(given, str):
        return [part.strip() for part in given.split(",")]
    if not isinstance(given, Sequence):
        return [given]
    if not given:
        raise InputError(f"--set gives {key!r} no value; give one, or several to search")
    return given
