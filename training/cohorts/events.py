"""Whether each patient had the event, as tables spell it."""

import re
from collections.abc import Set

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
_ENDPOINT = re.compile(r"(os|pfs|pfi|dfs|dfi|dss|rfs|efs|ttp|ttr)|.*(surv|recur|relaps|progress).*")
_FOLLOW_UP = re.compile(r"death|follow|contact")
_TIME_UNIT = re.compile(r"time|days?|weeks?|months?|years?")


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
            if _means_the_same(key, events or censored, column):
                option = "--positive" if events else "--negative"
                raise InputError(
                    f"{cell!r} in column {column!r} seems to mean the same as the value of "
                    f"{option}; name each value with --positive or --negative"
                )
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


def _means_the_same(key: str, named: Set[str], column: str) -> bool:
    meant = _plain_meaning(key, column)
    return (
        key not in named
        and meant is not None
        and meant in {_plain_meaning(k, column) for k in named}
    )


def _plain_meaning(key: str, column: str) -> bool | None:
    """cBioPortal's `1:DECEASED` goes by its number, unless its word says the opposite."""
    if coded := re.fullmatch(r"([01]) ?: ?(\w.*)", key):
        return coded[1] == "1" if _plain_meaning(coded[2], "") != (coded[1] == "0") else None
    if key in _SAYS_NOTHING_ITSELF and _TWO_FACED_NAME.search(name_key(column)):
        return None
    return True if _EVENT.fullmatch(key) else False if _CENSORED.fullmatch(key) else None


def event_column_of(table: Table, time_column: str) -> str | None:
    """The column of events that goes with one of times, as `os_event` does with `os_days`."""
    if time := _TIME_NAME.fullmatch(name_key(table.column(time_column))):
        # `smoking_status` is no event of `smoking_years`.
        loose = ("status", "") if _ENDPOINT.fullmatch(time[1]) else ()
        for word in ("event", "censor", "censored", "censorship", *loose):
            if column := table.find(time[1] + word):
                values = {value_key(c) for c in set(table.cells(column)) if not is_missing(c)}
                if len(values) <= 3:
                    return column
    return None


def looks_like_follow_up(column: str) -> bool:
    """By its name, such as `os_days`, `survival_months` or `days_to_death`."""
    rest, units = _TIME_UNIT.subn("", name_key(column))
    return bool(units and (_ENDPOINT.fullmatch(rest) or _FOLLOW_UP.search(rest)))
