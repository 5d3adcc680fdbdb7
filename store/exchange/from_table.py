"""From a table with a row for each tile to slides."""

import hashlib
import logging
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from eigenslide.core.errors import InputError, SlideError, some_of
from eigenslide.core.identifiers import patient_id_of, short_hash
from eigenslide.core.slide_table import PATIENT_COLUMNS, SLIDE_COLUMNS
from eigenslide.core.table_files import name_key
from eigenslide.core.tables import Table
from eigenslide.store.exchange.listing import PatientLookup
from eigenslide.store.exchange.settings import ImportSettings
from eigenslide.store.exchange.tile_table import TileTable, read_tile_table
from eigenslide.store.ingest import ImportSource, SlideFeatures
from eigenslide.store.layout import SlideRecord
from eigenslide.store.recipe import Recipe

log = logging.getLogger(__name__)

_NEVER_A_FEATURE = re.compile(
    r"(bag|slide|patient|case|tile|patch|instance|true|gt)?(labels?|target|class|outcome)"
    r"|y|ytrue|gt|groundtruth|split|fold|hospital|site|center|centre|cohort"
    r"|(row|tile|patch|instance|bag|slide|patient|case)?(id|idx|index|no|number|name)"
    r"|row|tile|patch|instance|bag|slide|patient|case|file|filename|path"
    r"|#?|unnamed:\d+|indexlevel\d+"
)
_MIN_NUMBERED_ROWS = 5
_MAX_CLASSES = 10

_HALF_MAX = float(np.finfo(np.float16).max)
_MAX_ROUNDING = 0.1
"""Of a column's standard deviation."""


def source_of_table(uri: str, settings: ImportSettings, patients: PatientLookup) -> ImportSource:
    patient_names = (*PATIENT_COLUMNS, "bag_id", "bag")
    table = read_tile_table(uri, id_names=(*patient_names, *SLIDE_COLUMNS), sheet=settings.sheet)
    header = table.header
    patient_column = header.find(*patient_names)
    slide_column = header.find(*SLIDE_COLUMNS) or patient_column or header.column("patient_id")
    places = [header.find(axis) for axis in "xy"] if all(map(header.find, "xy")) else []
    names = _feature_columns(
        table,
        taken=[patient_column, slide_column, *places],
        columns=settings.columns,
        ignore=settings.ignore,
    )
    slide_ids, slides = table.ids(slide_column)
    owners = _owners(table, patient_column, slide_ids, slides)
    try:
        owners = [patients.of(s, otherwise=o) for s, o in zip(slide_ids, owners, strict=True)]
    except SlideError as error:
        raise InputError(f"{header.source} has a slide with no patient: {error}") from None
    owner_numbers = np.unique(np.array(owners, object), return_inverse=True)[1][slides]
    screen = _ColumnScreen(names, slides=slides, patients=owner_numbers)
    vectors, recipe = _vectors(table, names, screen, settings)
    coords = _coords(table, places)

    order = np.argsort(slides, kind="stable")
    if recipe.width > len(names) and "tile" in header.columns and "file" in header.columns:
        # The store's own table keeps the order in a column, as its rows can be in any.
        order = np.lexsort((table.numbers("tile"), slides))
    rows = dict(zip(slide_ids, np.split(order, np.cumsum(np.bincount(slides))[:-1]), strict=True))
    records = []
    for (slide_id, own), patient_id in zip(rows.items(), owners, strict=True):
        stamp = hashlib.sha256(vectors[own].tobytes() + coords[own].tobytes()).hexdigest()[:32]
        record = SlideRecord(
            slide_id=slide_id, patient_id=patient_id, source=uri, stamp=stamp, tiles=len(own)
        )
        records.append(patients.with_mpp(record, slide_id))

    def read(record: SlideRecord) -> SlideFeatures:
        return SlideFeatures(record, vectors[rows[record.slide_id]], coords[rows[record.slide_id]])

    return ImportSource(recipe, records, read)


def _owners(
    table: TileTable, column: str | None, slide_ids: list[str], slides: NDArray[np.int32]
) -> Sequence[str | None]:
    """Each slide's patient, as the table states it."""
    if column is None:
        return [None] * len(slide_ids)
    patient_ids, patients = table.ids(column)
    first_rows = np.unique(slides, return_index=True)[1]
    owners = patients[first_rows]
    if len(wrong := np.flatnonzero(owners[slides] != patients)):
        slide = slides[wrong[0]]
        raise InputError(
            f"{table.where(wrong[0])} gives slide {slide_ids[slide]!r} to patient "
            f"{patient_ids[patients[wrong[0]]]!r}, but earlier it is "
            f"{patient_ids[owners[slide]]!r}'s; give each slide an id of its own"
        )
    return [patient_id_of(patient_ids[owner]) for owner in owners]


def _feature_columns(
    table: TileTable, *, taken: Sequence[str | None], columns: Sequence[str], ignore: Sequence[str]
) -> list[str]:
    """The features' names, in an order that doesn't depend on the table's.

    A label among them would be a perfect predictor.
    """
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


class _ColumnScreen:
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
        if not stands_alone or len(values) < _MIN_NUMBERED_ROWS or (values % 1).any():
            return None
        distinct = len(np.unique(values))
        counts_up = len(steps) >= _MIN_NUMBERED_ROWS and (steps == 1).all()
        if (
            counts_up
            or (np.diff(values) > 0).all()
            or distinct == len(values) == np.ptp(values) + 1
        ):
            return "numbers the rows"
        if not len(steps) and distinct <= _MAX_CLASSES:
            return "gives each patient one of a few whole numbers, as a label does"
        return None


def _family(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _vectors(
    table: TileTable, names: list[str], screen: _ColumnScreen, settings: ImportSettings
) -> tuple[NDArray[np.floating], Recipe]:
    imported = {"from": "table", "columns": short_hash(*(name.casefold() for name in names))[:16]}
    if settings.encoder:
        imported["encoder"] = settings.encoder
    scores = table.header.find("probability")
    if names == [scores]:
        recipe = Recipe(width=1, imported=imported, holds="probabilities")
        return _probabilities(table, names[0]), recipe
    if scores in names and not settings.columns:
        raise InputError(
            f"{table.header.source} has tile scores in {scores!r}, and also "
            f"{some_of(name for name in names if name != scores)}; pass --columns {scores} for "
            f"the scores, or --ignore {scores} for the rest as features"
        )
    if len(names) == 1 and pa.types.is_nested(table.cells[names[0]].type):
        vectors = _listed(table, names[0])
    else:
        vectors = _side_by_side(table, names, screen, vouched=bool(settings.columns))
    return vectors, Recipe(width=vectors.shape[1], imported=imported)


def _probabilities(table: TileTable, name: str) -> NDArray[np.float32]:
    values = table.numbers(name)
    if len(wrong := np.flatnonzero((values < 0) | (values > 1))):
        raise InputError(
            f"{table.where(wrong[0])}: {name!r} is {values[wrong[0]]:g}, not between 0 and 1; "
            "convert logits or percentages first"
        )
    return values.astype(np.float32)[:, None]


def _side_by_side(
    table: TileTable, names: list[str], screen: _ColumnScreen, *, vouched: bool
) -> NDArray[np.float16]:
    by_column = np.empty((len(names), len(table.lines)), np.float16)
    doubts = {}
    for stored, name in zip(by_column, names, strict=True):
        values = table.numbers(name)
        if doubt := screen.doubt(name, values):
            doubts[name] = doubt
        if not doubt or vouched:
            stored[:] = _halved(table, name, values)
    if doubts:
        found = "; ".join(f"{name!r} {doubt}" for name, doubt in list(doubts.items())[:5])
        if not vouched:
            raise InputError(
                f"in {table.header.source}, {found}. A model could learn the answer from such a "
                f"column. Pass --ignore {shlex.quote(','.join(list(doubts)[:20]))} or, if it is a "
                "feature, name all the features with --columns"
            )
        log.warning("taken as a feature because --columns names it: %s", found)
    return np.ascontiguousarray(by_column.T)


def _halved(table: TileTable, name: str, values: NDArray[np.float64]) -> NDArray[np.float16]:
    fix = "the store keeps half precision, so standardise the column or leave it out with --ignore"
    if abs(values[row := np.abs(values).argmax()]) > _HALF_MAX:
        raise InputError(f"{table.where(row)}: {name!r} is {values[row]:g}, beyond ±65,504; {fix}")
    halves = values.astype(np.float16)
    if np.ptp(values) and (values - halves).std() > _MAX_ROUNDING * values.std():
        raise InputError(
            f"in {table.header.source}, the values of {name!r} differ too little to survive "
            f"rounding ({values.min():.7g} to {values.max():.7g}); {fix}"
        )
    return halves


def _listed(table: TileTable, name: str) -> NDArray[np.float16]:
    column = table.cells[name]
    try:
        widths = pc.list_value_length(column).fill_null(0).to_numpy()
        if len(wrong := np.flatnonzero((widths != widths.max()) | (widths == 0))):
            raise InputError(
                f"{table.where(wrong[0])}: {name!r} holds {widths[wrong[0]]} numbers, and the "
                f"longest holds {widths.max()}; every tile needs a whole vector"
            )
        halves = pc.list_flatten(column).cast(pa.float16(), safe=False).to_numpy()
    except pa.ArrowException:
        raise InputError(f"in {table.header.source}, {name!r} is not a list of numbers") from None
    vectors: NDArray[np.float16] = halves.reshape(len(column), -1)
    if len(wrong := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
        raise InputError(
            f"{table.where(wrong[0])}: {name!r} holds a missing value, or one beyond ±65,504; "
            "correct it, or remove the row"
        )
    return vectors


def _coords(table: TileTable, places: Sequence[str | None]) -> NDArray[np.int32]:
    coords = np.zeros((len(table.lines), 2), np.int32)
    for axis, name in enumerate(filter(None, places)):
        values = np.rint(table.numbers(name))
        if abs(values[row := np.abs(values).argmax()]) >= 2**31:
            raise InputError(f"{table.where(row)}: {name!r} is {values[row]:g}; give it in pixels")
        coords[:, axis] = values
    return coords
