"""Which of a table's columns are features. A label among them would be a perfect predictor."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.exchange.tile_table import TileTable
from eigenslide.store.table_layout import name_key
from eigenslide.store.tables import Table

log = logging.getLogger(__name__)

_NEVER_A_FEATURE = re.compile(
    r"(bag|slide|patient|case|tile|patch|instance|true|gt)?(labels?|target|class|outcome)"
    r"|y|ytrue|gt|groundtruth|split|fold|hospital|site|center|centre|cohort"
    r"|(row|tile|patch|instance|bag|slide|patient|case)?(id|idx|index|no|number|name)"
    r"|row|tile|patch|instance|bag|slide|patient|case|file|filename|path"
    r"|#?|unnamed:\d+|indexlevel\d+"
)
_FEWEST_NUMBERED_ROWS = 5
_MOST_CLASSES = 10


def feature_columns(
    table: TileTable, *, taken: Sequence[str | None], columns: Sequence[str], ignore: Sequence[str]
) -> list[str]:
    """The features' names, in an order that doesn't depend on the table's."""
    header = table.header
    unwanted = {*taken, *_matching(header, ignore)}
    free = [name for name in header.columns if name not in unwanted]
    if columns:
        wanted = _matching(header, columns)
        chosen = [name for name in free if name in wanted]
    elif (vector := header.find("vector")) in free:
        chosen = [str(vector)]
    else:
        chosen = [name for name in free if not _NEVER_A_FEATURE.fullmatch(name_key(name))]
        # An empty f7 is a fault to report, and an empty column of notes is not.
        chosen = [name for name in chosen if _family(name) != name or not table.is_words(name)]
        # A first column without a name is the row number that pandas and R write.
        if "column 1" in chosen and "column 2" not in chosen:
            chosen.remove("column 1")
    if not columns and (left_out := set(free).difference(chosen)):
        log.info("not taken as features: %s; --columns overrides this", some_of(sorted(left_out)))
    if not chosen:
        raise InputError(f"{header.source} has no column of features; add some, or see --columns")
    return sorted(chosen, key=_natural)


def _matching(header: Table, patterns: Sequence[str]) -> set[str]:
    found = set()
    for given in patterns:
        for pattern in [given] if given in header.columns else map(str.strip, given.split(",")):
            exact = [pattern] if pattern in header.columns else []
            matches = exact or [name for name in header.columns if fnmatchcase(name, pattern)]
            found.update(matches or [header.column(pattern)])
    return found


def _natural(name: str) -> tuple[list[str], str]:
    """Puts f2 before f10."""
    return [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", name.casefold())], name


class Screen:
    """Finds columns that describe the patient or the row rather than the tile."""

    def __init__(
        self, names: Sequence[str], *, slides: NDArray[np.integer], patients: NDArray[np.integer]
    ) -> None:
        """`slides` and `patients` give each row's, as numbers."""
        self._families = Counter(map(_family, names))
        self._several_patients = bool(np.ptp(patients))
        bags = slides if len(np.unique(slides)) < len(slides) else patients
        self._order = np.argsort(bags, kind="stable")
        self._same_bag = np.diff(bags[self._order]) == 0

    def doubt(self, name: str, values: NDArray[np.float64]) -> str | None:
        """Why a column seems not to be a feature."""
        # One of f1, f2, ... may be a dead unit, and is unlikely to be a label or a row number.
        stands_alone = self._families[_family(name)] == 1
        if not np.ptp(values):
            # Tables imported one class at a time would differ in it.
            return "has one value throughout" if stands_alone and self._several_patients else None
        steps = np.diff(values[self._order])[self._same_bag]
        if len(steps) and not steps.any():
            return "is constant within every slide or patient, as a label, split or hospital is"
        if not stands_alone or len(values) < _FEWEST_NUMBERED_ROWS or (values % 1).any():
            return None
        distinct = len(np.unique(values))
        counts_up = len(steps) >= _FEWEST_NUMBERED_ROWS and (steps == 1).all()
        if (
            counts_up
            or (np.diff(values) > 0).all()
            or distinct == len(values) == np.ptp(values) + 1
        ):
            return "numbers the rows"
        if not len(steps) and distinct <= _MOST_CLASSES:
            return "gives each patient one of a few whole numbers, as a label does"
        return None


def _family(name: str) -> str:
    return re.sub(r"\d+", "", name)
