"""The many ways in which tables spell one value: labels, numbers, splits and tumour sides.

Right is the caecum to the hepatic flexure, and left the splenic flexure to the rectum. The
transverse colon, and a site that isn't specified, have no side.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.tables import is_missing

Split = Literal["train", "val", "test"]

MAX_NUMBERED_CATEGORIES = 10
_NUMBER = re.compile(r"[\s<>=≤≥]*([-+]?[.,]?\d[\d.,]*(?:e[-+]?\d\d?)?)\s*[+%]?\s*", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_SYNONYMS = {
    **dict.fromkeys(("y", "true"), "yes"),
    **dict.fromkeys(("n", "false"), "no"),
    "pos": "positive",
    "neg": "negative",
}

SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "tr", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "te", "tst", "holdout", "hold out", "held out"), "test"),
}

_SITES: dict[str | None, str] = {
    "right": "right, r, rt, rcc, proximal, cecum, caecum, coecum, cecal, caecal, ileocecal,"
    " ileocaecal, ileocecal valve, ileocaecal valve, ascending, ascendens, hepatic,"
    " hepatic flexure, right flexure, right colic flexure, c180, c182, c183",
    "left": "left, l, lt, lcc, distal, splenic, splenic flexure, left flexure, left colic flexure,"
    " descending, descendens, sigmoid, sigmoideum, sigma, rectosigmoid, recto sigmoid,"
    " rectosigmoideum, rectum, rectal, upper rectum, mid rectum, middle rectum, lower rectum,"
    " c185, c186, c187, c19, c199, c20, c209",
    None: ", transverse, transversum, proximal transverse, mid transverse, distal transverse,"
    " appendix, overlapping, overlapping lesion, overlapping sites, both, multiple,"
    " c18, c181, c184, c188, c189",
}
_SIDES = {site.strip(): side for side, sites in _SITES.items() for site in sites.split(",")}
_FILLER = re.compile(
    r"\b(colon|colorectal|hemicolon|large (bowel|intestine)|junction|sided?|of|the|nos"
    r"|unspecified|malignant neoplasm|tumou?r|cancer)\b"
)
_ICD_CODE = re.compile(r"\b(c\d\d)[.,]?(\d?)\b")


def value_key(cell: str) -> str:
    """One key for `MSI-H` and `msi_h `, or `1` and `1.0`. `HER2+` and `HER2-` stay apart."""
    text = unicodedata.normalize("NFKC", cell).strip().casefold()
    text = re.sub(r"[\u2010-\u2015\u2212]", "-", text)
    text = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", text)
    text = re.sub(r"^(-?\d+)([.,]0{1,2}|(\.0+)?e\+00)$", r"\1", text)
    text = re.sub(r"(?<=\w)\.$", "", text)
    return _SYNONYMS.get(text, text)


def usual_spellings(cells: Iterable[str]) -> dict[str, str]:
    """For each distinct cell, the most common spelling of its value."""
    counts = Counter(cells)
    usual: dict[str, str] = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        usual.setdefault(value_key(cell), cell.strip())
    return {cell: usual[value_key(cell)] for cell in counts}


def number_in(cell: str) -> float | None:
    """The number that a cell holds, going by that cell alone."""
    return numbers_in([cell])[cell]


def numbers_in(cells: Iterable[str]) -> dict[str, float | None]:
    """The number in each cell of a column. A bound, such as the `>89` of a masked age, is one.

    `1,200` is none unless another cell shows whether commas mark decimals or thousands.
    """
    digits = {cell: _digits(cell) for cell in set(cells)}
    with_comma = [text for text in digits.values() if "," in text]
    decimal = any(not _THOUSANDS.fullmatch(text) for text in with_comma)
    grouping = bool(with_comma) and any("." in t or t.count(",") > 1 for t in digits.values())
    numbers: dict[str, float | None] = {}
    for cell, text in digits.items():
        if decimal:
            swapped = text.translate({ord(","): ".", ord("."): ","})
            text = (
                swapped.replace(",", "")
                if _THOUSANDS.fullmatch(swapped)
                else text.replace(",", ".")
            )
        elif grouping:
            text = text.replace(",", "")
        try:
            numbers[cell] = float(text)
        except ValueError:
            numbers[cell] = None
    return numbers


def _digits(cell: str) -> str:
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    found = _NUMBER.fullmatch(_SPACED_THOUSANDS.sub("", text)) if len(text) < 100 else None
    return found[1] if found else ""


def are_bands(values: Sequence[str]) -> bool:
    """Whether they are a few groups, such as `<50` and `>=50`, rather than numbers."""
    bounds = sum(value.strip()[:1] in "<>≤≥" for value in values)
    return bounds > 1 and len(values) <= MAX_NUMBERED_CATEGORIES


def are_numbers(values: Sequence[str], column: str, *, min_count: int) -> bool:
    """Whether these distinct values are more than `min_count` numbers, rather than categories."""
    words = [value for value in values if number_in(value) is None]
    numbers = len(values) - len(words)
    if words and numbers > max(MAX_NUMBERED_CATEGORIES, len(words)):
        raise InputError(
            f"column {column!r} holds numbers, but also {some_of(words)}; correct or empty those"
        )
    return not words and numbers > min_count and not are_bands(values)


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key that puts `fold 2` before `fold 10`."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", text)]


def side_of(site: str) -> str | None:
    """Give "left", "right" or None. Raises KeyError for a spelling that isn't known."""
    if is_missing(site):
        return None
    text = site.casefold()
    if codes := _ICD_CODE.findall(text):
        sides = {_SIDES["".join(code)] for code in codes}
        return sides.pop() if len(sides) == 1 else None
    return _SIDES[" ".join(_FILLER.sub("", re.sub(r"[\W_]+", " ", text)).split())]
