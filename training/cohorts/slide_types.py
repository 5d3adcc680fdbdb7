"""TCGA's samples and kinds of slide, which must not be pooled into one bag.

A patient has diagnostic (formalin-fixed) slides of the tumour, frozen sections of it, and often
frozen sections of normal tissue. Slides without a TCGA barcode are of no kind, and always stay.
"""

from collections.abc import Iterable

from eigenslide.core.identifiers import tcga_barcode
from eigenslide.training.cohorts.settings import SlideType

_PREFERRED: tuple[SlideType, ...] = ("diagnostic", "frozen", "normal")
_FIRST_NORMAL_SAMPLE = "10"


def is_normal(sample: str) -> bool:
    return sample >= _FIRST_NORMAL_SAMPLE


def sample_of_slide(slide_id: str) -> str | None:
    """The two digits of a slide's sample. Without a vial's letter, they may just count files."""
    barcode = tcga_barcode(slide_id)
    if barcode is None or barcode.sample is None or not (barcode.slide or barcode.sample[2:]):
        return None
    return barcode.sample[:2]


def type_of_slide(slide_id: str) -> SlideType | None:
    barcode, sample = tcga_barcode(slide_id), sample_of_slide(slide_id)
    if sample and is_normal(sample):
        return "normal"
    if barcode is None or barcode.slide is None:
        return None
    return "diagnostic" if barcode.slide.rpartition("-")[2].startswith("DX") else "frozen"


def best_type(slide_ids: Iterable[str]) -> SlideType | None:
    """Diagnostic slides where a cohort has any, else frozen ones, else normal tissue."""
    present = set(map(type_of_slide, slide_ids))
    return next((each for each in _PREFERRED if each in present), None)


def of_other_types(slide_ids: Iterable[str], wanted: SlideType | None) -> dict[str, str]:
    """The slides to leave out, each with the reason."""
    return {
        slide_id: f"a {own} slide, where {wanted} ones are used"
        for slide_id in slide_ids
        if wanted not in (None, "all") and (own := type_of_slide(slide_id)) not in (None, wanted)
    }


def preferred_sample(samples: Iterable[str], slide_type: SlideType | None) -> str | None:
    """The lowest number, which is the primary tumour, unless normal tissue is wanted."""
    return min(samples, key=lambda s: (is_normal(s) != (slide_type == "normal"), s), default=None)
