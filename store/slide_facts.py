"""What users say of their slides, to `embed` and `import` alike: patients and pixel sizes."""

import math
import re

from eigenslide.store.errors import InputError
from eigenslide.store.identifiers import patient_id_of
from eigenslide.store.settings import COARSEST_MPP, FINEST_MPP
from eigenslide.store.tables import is_missing

PATIENT_COLUMNS = (
    *("patient_id", "patient", "case_id", "case"),
    *("subject_id", "subject", "participant_id"),
)
MPP_COLUMNS = ("mpp", "slide_mpp", "mpp (µm)", "mpp (um)", "microns_per_pixel", "um_per_px")


def compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(
            f"--patient-pattern {text!r} is not a regular expression ({error}); "
            "for names like P12_a it would be '^([^_]+)_'"
        ) from None


def patient_in(match: re.Match[str] | None) -> str | None:
    """The group `patient`, else the first group, else the whole match."""
    if match is None:
        return None
    found = match[match.re.groupindex.get("patient", min(match.re.groups, 1))]
    return patient_id_of(found) if found else None


def mpp_in(cell: str, where: str) -> float | None:
    """A table's pixel size, or None if the cell gives none."""
    if is_missing(cell):
        return None
    try:
        mpp = float(cell.replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise InputError(f"{where}: mpp is {cell!r}; give µm per pixel as a number, such as 0.25")
    return mpp
