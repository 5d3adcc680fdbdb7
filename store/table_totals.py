"""Telling a row of totals from a patient whose first cell says "Total", as a resection's may."""

import re
from collections.abc import Sequence

from eigenslide.store.table_layout import name_key

TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)

_AMOUNT = re.compile(r"\(?(n ?[=:] ?)?[-+]?\d[\d\s,.'/%()]*( [a-z]+s)?\)?|=.*", re.IGNORECASE)
"""Such as 12, 61.5, n = 12, 5 (42%), 12 patients or a formula."""
_ID_NAME = re.compile(r".*(id|identifier|barcode|name)|patient|case|subject|participant|slide|bag")
_MIN_KEYS = 5
"""A column of any name holds ids if the caller asks for it and this many values, all, differ."""


def shows_a_record(name: str, above: Sequence[str], cell: str, *, wanted: Sequence[str]) -> bool:
    """Whether a column's last cell is an id or a category, which no totals row would hold.

    `above` are the column's other values. An amount in a column of ids may well be their count.
    """
    if TOTAL.fullmatch(cell):
        return False
    holds_ids = _ID_NAME.fullmatch(name_key(name)) is not None or (
        name_key(name) in map(name_key, wanted) and len(set(above)) == len(above) >= _MIN_KEYS
    )
    if not _AMOUNT.fullmatch(cell):
        return holds_ids or _shape(cell) in map(_shape, above)
    if not holds_ids or _shape(cell) not in map(_shape, above):
        return False
    if not all(each.isdecimal() and len(each) < 20 for each in (*above, cell)):
        return True
    numbers = [int(each) for each in above]
    tallies = {len(numbers), len(set(numbers)), sum(numbers)}
    return cell.startswith("0") or int(cell) == max(numbers) + 1 or int(cell) not in tallies


def _shape(text: str) -> str:
    return re.sub(r"\d+", "0", text)
