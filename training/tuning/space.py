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
    names: Sequence[str],
    chosen: Mapping[str, object],
    recipes: Mapping[str, Recipe],
    task: Task,
    *,
    across_hospitals: bool = False,
) -> list[Configuration]:
    """For each feature set, each aggregator's grid with `chosen` values, from the simplest."""
    searched = {features: names or DEFAULTS[recipe.holds] for features, recipe in recipes.items()}
    kinds = {name: aggregator_class(name) for own in searched.values() for name in own}
    grids = _grids(kinds, chosen, task, across_hospitals=across_hospitals)
    count = sum(
        math.prod(map(len, grids[name].values())) for own in searched.values() for name in own
    )
    if count > MAX_CONFIGURATIONS:
        raise InputError(
            f"these settings make {count:,} configurations, and the limit is "
            f"{MAX_CONFIGURATIONS:,}; give --set fewer values"
        )
    complexities = {}
    for features, recipe in recipes.items():
        _refuse_mismatches({name: kinds[name] for name in searched[features]}, recipe)
        for name in searched[features]:
            for values in itertools.product(*grids[name].values()):
                settings = kinds[name].configure(dict(zip(grids[name], values, strict=True)))
                for whole in kinds[name].completed(settings, width=recipe.fold_width):
                    each = Configuration(aggregator=name, settings=asdict(whole), features=features)
                    complexities[each] = each.build(recipe.fold_width, task).complexity
    return sorted(complexities, key=complexities.__getitem__)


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
    kinds: Mapping[str, type[Aggregator[Any]]],
    chosen: Mapping[str, object],
    task: Task,
    *,
    across_hospitals: bool,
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
        name: {
            **kinds[name].search_space(own.keys(), task),
            **(kinds[name].hospital_grid if across_hospitals else {}),
            **own,
        }
        for name, own in given.items()
    }


def _values(key: str, given: object) -> Sequence[object]:
    if isinstance(given, str):
        return [part.strip() for part in given.split(",")]
    if not isinstance(given, Sequence):
        return [given]
    if not given:
        raise InputError(f"--set gives {key!r} no value; give one, or several to search")
    return given
