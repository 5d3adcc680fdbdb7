"""The many ways in which tables spell one value: labels, numbers, splits and tumour sides.

Right is the caecum to the hepatic flexure, and left the splenic flexure to the rectum. The
transverse colon, and a site that isn't specified, have no side.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from eigenslide.core.tables import is_missing

Split = Literal["train", "val", "test"]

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
    """The number that a cell holds. A bound, such as the `>89` of a masked age, counts as one.

    `1,200` is none, since its comma may mark thousands or decimals.
    """
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    found = re.fullmatch(
        r"[\s<>=≤≥]*([-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d\d?)?)\s*[+%]?\s*", text, re.I
    )
    if not found or len(found[1]) > 100 or re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", found[1]):
        return None
    return float(found[1].replace(",", "."))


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
