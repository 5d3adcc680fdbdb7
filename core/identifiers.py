"""What an id says (TCGA barcodes), and when two spellings are one id."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

# The site has exactly two characters, so a name such as `blk-AAAATCGA-TCGA-CK-5914` can't
# match at its first "TCGA". R writes dots for the dashes.
_BARCODE = re.compile(
    r"TCGA[-._](?P<site>[A-Z0-9]{2})[-._](?P<participant>[A-Z0-9]{4})(?![A-Z0-9])"
    r"(?:[-._](?P<sample>\d\d[A-Z]?)(?![A-Z0-9])"
    r"(?:[-._](?P<portion>\d\d)[-._](?P<section>[A-Z]{2}[A-Z0-9]{1,2})(?![A-Z0-9]))?)?",
    re.IGNORECASE | re.ASCII,
)
_UUID = re.compile(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_EXTENSION = re.compile(
    r"(\.ome)?\.(avs|bif|bmp|btf|czi|dcm|h5|hdf5|jpe?g|mrxs|ndpi|png|pt|scn|svs|svslide|tf[28]"
    r"|tiff?|vm[su]|webp)$",
    re.IGNORECASE,
)


class Barcode(NamedTuple):
    """The parts of a TCGA barcode, in upper case."""

    patient: str
    hospital: str
    """The tissue source site."""
    slide: str | None
    """None for the barcode of a patient, a sample or an aliquot."""
    sample: str | None = None
    """The sample's type, such as 01 for a primary tumour, and its vial's letter if it is given."""


def tcga_barcode(text: str) -> Barcode | None:
    """The first TCGA barcode anywhere in `text`."""
    found = _BARCODE.search(text)
    if found is None:
        return None
    parts = ["TCGA", *(part.upper() for part in found.groups() if part)]
    slide = "-".join(parts) if found["section"] else None
    return Barcode("-".join(parts[:3]), parts[1], slide, parts[3] if found["sample"] else None)


def without_extension(name: str) -> str:
    """Drop the ending of a slide, image or feature file. `a.1.svs` gives `a.1`; `a.1` stays."""
    return _EXTENSION.sub("", name)


def slide_id_of(file_name: str) -> str:
    """A file's slide id: its name, less the extension and the UUID that follows a TCGA barcode."""
    stem = without_extension(file_name)
    found = _BARCODE.match(stem)
    if found and found["section"] and _UUID.fullmatch(stem, found.end()):
        return found[0]
    return stem


def patient_id_of(identifier: str) -> str:
    """The patient of a TCGA sample, slide or file. Any other id is its own patient."""
    barcode = tcga_barcode(identifier)
    return barcode.patient if barcode else identifier


def content_of(digest: str) -> str:
    """The part of a slide's digest that copies share, whatever overrides were applied to each."""
    return digest.partition("+")[0]


def loose_id(identifier: str) -> str:
    """An id without its spaces, letter case and extension. `007` and `7` stay different.

    `7.0` is `7`, because pandas writes a column of whole numbers that way once one is missing.
    """
    text = "".join(unicodedata.normalize("NFKC", identifier).split())
    return slide_id_of(re.sub(r"^(\d+)\.0$", r"\1", text)).casefold()


class IdIndex:
    """Finds the ids that another source's spelling may stand for."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._exact = set(ids)
        self._loose: dict[str, list[str]] = {}
        for identifier in sorted(self._exact):
            self._loose.setdefault(loose_id(identifier), []).append(identifier)

    def candidates(self, spelling: str) -> list[str]:
        """The id itself if it is known, else every id that differs only as `loose_id` allows."""
        return [spelling] if spelling in self._exact else self._loose.get(loose_id(spelling), [])


def short_hash(*parts: object) -> str:
    """A file name that stands for these values without revealing them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def fingerprint(text: str) -> str:
    """Lets a model recognise an id or a slide without listing it."""
    return hashlib.sha256(text.encode()).hexdigest()[:20]
