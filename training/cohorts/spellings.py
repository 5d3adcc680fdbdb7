"""The many ways in which tables spell one value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from eigenslide.training.cohorts.cohort import Split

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
    """The number that a cell holds. A bound, such as the `>89` of a masked age, counts as one."""
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    found = re.fullmatch(
        r"[\s<>=≤≥]*([-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d\d?)?)\s*[+%]?\s*", text, re.I
    )
    return float(found[1].replace(",", ".")) if found and len(found[1]) < 100 else None


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key that puts `fold 2` before `fold 10`."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", text)]
