"""Whether each patient had the event, as tables spell it."""

import re

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.table_files import name_key
from eigenslide.core.tables import Table, is_missing
from eigenslide.training.cohorts.patients import PatientTable
from eigenslide.training.cohorts.settings import TargetSettings
from eigenslide.training.cohorts.spellings import value_key

_EVENT = re.compile(
    r"1|yes|dead|died|death|deceased|expired|event|observed|uncensored|dod|dead (of|with|from) .*"
    r"|recurred|recurrence|relapsed?|progress(ed|ion)|recurred ?/ ?progressed"
)
_CENSORED = re.compile(
    r"0|no|alive|living|live|survived|censor(ed)?|ned|awd|alive .*|lost to follow ?up"
    r"|(disease|progression|recurrence|event) ?free|no (event|recurrence|relapse|progression)"
)
_SAYS_NOTHING_ITSELF = {"0", "1", "yes", "no"}
# Under these names, 1 and "yes" are used for either meaning.
_TWO_FACED_NAME = re.compile(r"cens|cnsr|alive|living|survived|survivor|free$")
_TIME_NAME = re.compile(r"(.*?)(time)?(in)?(time|days?|weeks?|months?|years?)")
_EVENT_WORDS = ("event", "status", "censor", "censored", "censorship", "")


def read_events(
    patients: PatientTable, settings: TargetSettings
) -> tuple[dict[str, bool], list[str]]:
    """Patients whose cell is missing are absent. The note says which values are events."""
    column = patients.table.column(str(settings.event_column))
    cells = patients.table.cells(column)
    found = sorted({cells[row] for rows in patients.rows.values() for row in rows})
    found = [cell for cell in found if not is_missing(cell)]
    if settings.relabel:
        raise InputError("--relabel is not for survival; name the events with --positive")
    events, censored = (
        set(map(value_key, each)) for each in (settings.positive, settings.negative)
    )
    if absent := (events | censored) - set(map(value_key, found)):
        raise InputError(
            f"column {column!r} has no value {some_of(sorted(absent))}; it has "
            f"{some_of(found, most=12)}"
        )
    meaning: dict[str, bool | None] = {}
    for cell in found:
        key = value_key(cell)
        if events and censored:
            meaning[cell] = key in events if key in events | censored else None
        elif events or censored:
            meaning[cell] = key in events if events else key not in censored
        elif (meant := _plain_meaning(key, column)) is not None:
            meaning[cell] = meant
        else:
            raise InputError(
                f"can't tell which of {some_of(found, most=12)} in column {column!r} mean that the "
                "event happened; name each that does with --positive"
            )
    named = some_of(cell for cell in found if meaning[cell]) or "no value"
    return patients.merge(column, [meaning.get(cell) for cell in cells]), [
        f"in {column!r}, {named} is the event"
    ]


def _plain_meaning(key: str, column: str) -> bool | None:
    """cBioPortal's `1:DECEASED` goes by its number."""
    if coded := re.match(r"([01]) ?: ?\w", key):
        return coded[1] == "1"
    if key in _SAYS_NOTHING_ITSELF and _TWO_FACED_NAME.search(name_key(column)):
        return None
    return True if _EVENT.fullmatch(key) else False if _CENSORED.fullmatch(key) else None


def event_column_of(table: Table, time_column: str) -> str | None:
    """The column of events that goes with one of times, as `os_event` does with `os_days`."""
    if time := _TIME_NAME.fullmatch(name_key(table.column(time_column))):
        for word in _EVENT_WORDS:
            column = table.find(time[1] + word) if time[1] + word else None
            if (
                column
                and len({value_key(c) for c in set(table.cells(column)) if not is_missing(c)}) <= 3
            ):
                return column
    return None
