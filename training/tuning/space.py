"""The configurations that a search may try."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from eigenslide.core.errors import InputError
from eigenslide.store.recipe import Recipe
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.registry import DEFAULTS, Configuration, aggregator_class
from eigenslide.training.tasks.base import Task

MAX_CONFIGURATIONS = 5000
MIN_TILES_FOR_RARE = 100


class Range(NamedTuple):
    """Whole numbers if its ends are."""

    low: float
    high: float

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if isinstance(self.low, int) else math.inf


class Space(NamedTuple):
    configurations: list[Configuration]
    """From the simplest. A range is represented by its two ends."""
    ranges: dict[str, dict[str, Range]]
    """By aggregator and setting."""


def default_aggregators(recipe: Recipe, *, typical_tiles: float) -> list[str]:
    """In a small bag no tile is rare."""
    names = DEFAULTS[recipe.holds]
    return [name for name in names if name != "rare" or typical_tiles >= MIN_TILES_FOR_RARE]


def search_space(
    searched: Mapping[str, Sequence[str]],
    chosen: Mapping[str, object],
    recipes: Mapping[str, Recipe],
    task: Task,
    *,
    across_hospitals: bool = False,
    quick: bool = False,
) -> Space:
    """For each feature set, the grids of its `searched` aggregators, with `chosen` values."""
    kinds = {name: aggregator_class(name) for own in searched.values() for name in own}
    grids = _grids(kinds, chosen, task, across_hospitals=across_hospitals, quick=quick)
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
    found = sorted(complexities, key=complexities.__getitem__)
    ranges: dict[str, dict[str, Range]] = {name: {} for name in kinds}
    for name, grid in grids.items():
        for setting in (key for key, values in grid.items() if isinstance(values, _Ends)):
            ends = varied(found, name).get(setting, ())
            if len(ends) != 2 or not all(type(end) in (int, float) for end in ends):
                raise InputError(f"a range for {setting!r} needs two different numbers, as in 1..9")
            ranges[name][setting] = own = Range(*sorted(ends))
            if isinstance(own.low, int):
                # Some settings take only multiples.
                kinds[name].configure({setting: own.low + 1})
    return Space(found, ranges)


def lists_several(chosen: Mapping[str, object]) -> bool:
    return any(len(_values(*each)) > 1 for each in chosen.items())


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
    quick: bool,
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
            **(kinds[name].quick_grid if quick else {}),
            **own,
        }
        for name, own in given.items()
    }


class _Ends(list[str]):
    """Of a range, as typed."""


def _values(key: str, given: object) -> Sequence[object]:
    if isinstance(given, str) and re.fullmatch(r"[-+\d.eE\s]*\.\.[-+\d.eE\s]*", given):
        return _Ends(part.strip() for part in given.split("..", 1))
    if isinstance(given, str):
        return [part.strip() for part in given.split(",")]
    if not isinstance(given, Sequence):
        return [given]
    if not given:
        raise InputError(f"--set gives {key!r} no value; give one, or several to search")
    return given
