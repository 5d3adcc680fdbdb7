"""Finding erased ids in cells and in prose, without touching the ids that resemble them."""

import re
from collections.abc import Set

from eigenslide.store.identifiers import loose_id, patient_id_of

ERASED = "[erased]"

_QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
# `7`, `0.5` and `ann` may be a count, a score and a word. `P7` can only be an id.
_PLAIN = re.compile(r"[^\W\d_]+|[\d.,]+")


class Mentions:
    """`kept` are the ids that stay, such as `p1-b` or `P1` when `p1` goes."""

    def __init__(self, erased: Set[str], kept: Set[str]) -> None:
        self._erased, self._kept = erased, kept - erased
        self._loose = set(map(loose_id, erased))
        spellings = {spelling for name in erased for spelling in (name, repr(name)[1:-1])}
        self._in_quotes = self._pattern(spellings)
        self._anywhere = self._pattern({name for name in spellings if not _PLAIN.fullmatch(name)})

    def is_erased(self, cell: str) -> bool:
        """Whether a whole cell is an erased id, in any spelling that a label table may use."""
        if cell in self._erased or cell in self._kept:
            return cell in self._erased
        return not self._loose.isdisjoint((loose_id(cell), loose_id(patient_id_of(cell))))

    def may_be_in(self, text: str) -> bool:
        """A quick look, to spare the careful one."""
        return bool(self._in_quotes.search(text))

    def are_in(self, text: str) -> bool:
        """Whether the text is an erased id, a list with one, or prose that names one."""
        return any(map(self.is_erased, text.split(", "))) or self.redacted(text) != text

    def redacted(self, text: str) -> str:
        """An id that could be a word or a number counts only in quotes, where messages put ids."""
        parts = _QUOTED.split(text)
        return "".join(
            (self._in_quotes if number % 2 else self._anywhere).sub(self._replacement, part)
            for number, part in enumerate(parts)
        )

    def redacted_where_certain(self, text: str) -> str:
        """For text that may quote other things, such as classes named `0` and `1`."""
        return self._anywhere.sub(self._replacement, text)

    def _replacement(self, match: re.Match[str]) -> str:
        return match[0] if match[0] in self._kept else ERASED

    def _pattern(self, names: Set[str]) -> re.Pattern[str]:
        """The kept ids that contain an erased one match too, and first, to be left as they are."""
        if not names:
            return re.compile("(?!)")
        erased = _any_of(names)
        return _any_of({*names, *filter(erased.search, self._kept)})


def _any_of(names: Set[str]) -> re.Pattern[str]:
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])(?:{longest_first})(?![^\W_])", re.IGNORECASE)
