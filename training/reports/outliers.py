"""Which slides of a feature set deserve a look, and why."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from eigenslide.store.errors import some_of
from eigenslide.store.identifiers import content_of
from eigenslide.store.records import SlideRecord

MOST_DEVIATIONS = 3.5
"""From the median, in robust standard deviations (Iglewicz and Hoaglin 1993)."""

_FEWEST_SLIDES = 8
_MAD_PER_DEVIATION = 0.6745
_MOST_INK_SHARE, _MOST_ENLARGEMENT = 0.1, 1.2


def outliers(slides: Sequence[SlideRecord]) -> dict[str, list[str]]:
    """The reasons, by slide id, for slides that have tiles."""
    reasons = defaultdict(list)
    for record, median in _far_out(slides, lambda record: record.tiles, least_factor=2):
        reasons[record.slide_id].append(f"{record.tiles:,} tiles, where {median:,.0f} are usual")
    for record, median in _far_out(slides, lambda record: record.mpp, least_factor=1.3):
        reasons[record.slide_id].append(f"{record.mpp:.3g} µm/px, where {median:.3g} is usual")
    copies = defaultdict(list)
    for record in slides:
        copies[content_of(record.digest)].append(record.slide_id)
    for record in slides:
        reasons[record.slide_id] += _faults(record)
        if record.digest and len(alike := copies[content_of(record.digest)]) > 1:
            others = some_of([other for other in alike[:4] if other != record.slide_id][:3])
            reasons[record.slide_id].append(f"the same content as {others}")
    return {slide_id: found for slide_id, found in sorted(reasons.items()) if found}


def _far_out(
    slides: Sequence[SlideRecord],
    value_of: Callable[[SlideRecord], float | None],
    *,
    least_factor: float,
) -> list[tuple[SlideRecord, float]]:
    """Judged by ratio. In a uniform cohort, `least_factor` keeps small differences out."""
    known = [(record, value) for record in slides if (value := value_of(record))]
    if len(known) < _FEWEST_SLIDES:
        return []
    logs = np.log([value for _, value in known])
    distances = np.abs(logs - np.median(logs))
    limit = max(MOST_DEVIATIONS * np.median(distances) / _MAD_PER_DEVIATION, np.log(least_factor))
    median = float(np.exp(np.median(logs)))
    return [(known[row][0], median) for row in np.flatnonzero(distances > limit)]


def _faults(record: SlideRecord) -> Iterator[str]:
    quality = record.quality
    if record.tiles_lost:
        yield f"{record.tiles_lost:,} damaged tiles"
    if (ink := quality.get("ink_mm2", 0)) > _MOST_INK_SHARE * quality.get("tissue_mm2", 0):
        yield f"{ink:.2g} mm² of ink"
    if (enlargement := quality.get("enlargement", 1)) > _MOST_ENLARGEMENT:
        yield f"tiles enlarged {enlargement:.1f} times"
    if quality.get("stain_normalised") == 0:
        yield "its stain couldn't be estimated"
    if record.mpp_filled_in:
        yield "its pixel size came from --slide-mpp"
