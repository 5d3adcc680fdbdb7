"""The rows of a large JSON body, found without parsing them.

A parser that is given the whole body builds an object for every element, whatever it is, and no
other thread runs until it is done. So it is given the rows one at a time, and the rest alone.
"""

import re
from typing import NamedTuple

from eigenslide.serving.http.refusals import TooLargeError

MAX_BYTES_BESIDE_ROWS, MAX_BYTES_PER_COORDINATE_PAIR = 10**6, 100
_MAX_OTHER_BRACKETS = 4096

_SPACE = rb"[ \t\r\n]{0,1000}+"
_OPENING = re.compile(rb'"vectors"%b:%b\[' % (_SPACE, _SPACE))
_ROW = rb"(?P<row>\[)(?!%b\[)" % _SPACE
_FIRST_ROW = re.compile(rb"%b(?:%b|\])" % (_SPACE, _ROW))
_NEXT_ROW = re.compile(rb"%b(?:,%b%b|\])" % (_SPACE, _SPACE, _ROW))


class Split(NamedTuple):
    rows: list[slice]
    """Where each row of `vectors` lies in the body."""
    rest: bytearray
    """The body, with an empty list as its `vectors`."""


def split_rows(body: bytearray, *, max_rows: int) -> Split:
    room = MAX_BYTES_BESIDE_ROWS + MAX_BYTES_PER_COORDINATE_PAIR * max_rows
    rows: list[slice] = []
    start = end = 0
    if opening := _OPENING.search(body, 0, room):
        start = end = opening.end()
        while (found := (_NEXT_ROW if rows else _FIRST_ROW).match(body, end)) and found["row"]:
            if len(rows) == max_rows:
                raise TooLargeError(f"there are too many tiles; the limit is {max_rows:,}")
            if not (end := body.find(b"]", found.end()) + 1):
                raise ValueError("it ends within a vector")
            rows.append(slice(found.start("row"), end))
        if not found:
            raise ValueError(f"'vectors' must be a list of lists of numbers (byte {end})")
    if start + len(body) - end > room:
        raise TooLargeError(f"the body holds over {room:,} bytes beside the rows of 'vectors'")
    rest = body[:start] + body[end:]
    if rest.count(b"[") > max_rows + _MAX_OTHER_BRACKETS:
        raise TooLargeError(f"there are too many coordinates; the limit is {max_rows:,}")
    return Split(rows, rest)
