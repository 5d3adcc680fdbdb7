"""The verb `store report`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simplejpeg
from matplotlib.axes import Axes

from eigenslide.core.errors import some_of
from eigenslide.core.identifiers import content_of
from eigenslide.core.locations import read_file, write_file
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.pipelines.slides.reader import shrink
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import SlideRecord
from eigenslide.store.sidecars import mask_uri
from eigenslide.store.upkeep.settings import ReportSettings
from eigenslide.training.registry.model_card import input_of
from eigenslide.training.reports.page import Grid, Picture, chart, jpeg_uri, render

MAX_DEVIATIONS = 3.5
"""From the median, in robust standard deviations (Iglewicz and Hoaglin 1993)."""

_MIN_SLIDES = 8
_MAD_PER_DEVIATION = 0.6745
_MAX_INK_SHARE, _MAX_ENLARGEMENT = 0.1, 1.2

MAX_LISTED = 10_000
MASK_BYTES = 10_000_000

_LARGEST_MASK_PX, _SMALLEST_MASK_PX = 320, 96
_BYTES_PER_PX = 0.3
_READERS = 16


def outliers(slides: Sequence[SlideRecord]) -> dict[str, list[str]]:
    """The reasons, by slide id, for slides that have tiles."""
    reasons = defaultdict(list)
    for record, median in _far_out(slides, lambda record: record.tiles, min_factor=2):
        reasons[record.slide_id].append(f"{record.tiles:,} tiles, where {median:,.0f} are usual")
    for record, median in _far_out(slides, lambda record: record.mpp, min_factor=1.3):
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
    min_factor: float,
) -> list[tuple[SlideRecord, float]]:
    """Judged by ratio. In a uniform cohort, `min_factor` keeps small differences out."""
    known = [(record, value) for record in slides if (value := value_of(record))]
    if len(known) < _MIN_SLIDES:
        return []
    logs = np.log([value for _, value in known])
    distances = np.abs(logs - np.median(logs))
    limit = max(MAX_DEVIATIONS * np.median(distances) / _MAD_PER_DEVIATION, np.log(min_factor))
    median = float(np.exp(np.median(logs)))
    return [(known[row][0], median) for row in np.flatnonzero(distances > limit)]


def _faults(record: SlideRecord) -> Iterator[str]:
    quality = record.quality
    if record.tiles_lost:
        yield f"{record.tiles_lost:,} damaged tiles"
    if (ink := quality.get("ink_mm2", 0)) > _MAX_INK_SHARE * quality.get("tissue_mm2", 0):
        yield f"{ink:.2g} mm² of ink"
    if (enlargement := quality.get("enlargement", 1)) > _MAX_ENLARGEMENT:
        yield f"tiles enlarged {enlargement:.1f} times"
    if quality.get("stain_normalised") == 0:
        yield "its stain couldn't be estimated"
    if record.mpp_filled_in:
        yield "its pixel size came from --slide-mpp"


class QualityReport(Frozen):
    features: str
    report: str
    counts: dict[str, int]
    outliers: dict[str, list[str]]


@verb(ReportSettings)
def store_report(settings: ReportSettings) -> QualityReport:
    """Write the page, and return its findings."""
    features = FeatureStore.of(settings).open(settings.features)
    slides = features.slides()
    done = [record for record in slides if record.state == "done"]
    odd, counts = outliers(done), Counter[str](record.state for record in slides)
    # What needs a look comes first, so that it has its picture however large the cohort is.
    listed = sorted(slides, key=lambda r: (r.state == "done", r.slide_id not in odd))[:MAX_LISTED]
    page = render(
        "cohort.html",
        name=features.name,
        input=input_of(features.recipe),
        counts=counts,
        slides=len(slides),
        patients=len({record.patient_id for record in done}),
        tiles=sum(record.tiles for record in done),
        charts=_histograms(done),
        outliers=odd,
        without_tiles=Grid(
            ("Slide", "Patient", "State", "Reason"),
            [(r.slide_id, r.patient_id, r.state, r.reason) for r in listed if r.state != "done"],
        ),
        listed=listed,
        masks=_masks(features, listed),
    )
    out = settings.out or str(Workspace.of(settings).folder("reports") / f"{features.name}.html")
    write_file(out, page)
    return QualityReport(features=features.name, report=out, counts=counts, outliers=odd)


def _histograms(slides: Sequence[SlideRecord]) -> list[Picture]:
    columns: dict[str, Sequence[float]] = {
        "Tiles": [record.tiles for record in slides],
        "Pixel size, µm": [record.mpp for record in slides if record.mpp],
        "Tissue, mm²": [r.quality["tissue_mm2"] for r in slides if "tissue_mm2" in r.quality],
    }

    def histogram(title: str, values: Sequence[float]) -> Picture:
        span = 0.95 * min(values), 1.05 * max(values)

        def draw(axes: Axes) -> None:
            axes.hist(values, 30, range=span)
            axes.locator_params("y", integer=True)

        least, most = (f"{round(each(values), 3):,g}" for each in (min, max))
        return chart(draw, f"{title}: from {least} to {most}.", x=title, y="Slides")

    return [histogram(title, values) for title, values in columns.items() if values]


def _masks(features: FeatureSet, slides: Sequence[SlideRecord]) -> dict[str, str]:
    """As many as `MASK_BYTES` holds. They are smaller in a larger cohort."""
    tiled = [record.slide_id for record in slides if record.mpp]
    fitting_px = math.sqrt(MASK_BYTES / _BYTES_PER_PX / max(len(tiled), 1))
    side = int(np.clip(fitting_px, _SMALLEST_MASK_PX, _LARGEST_MASK_PX))

    def small(slide_id: str) -> str:
        if not (content := read_file(mask_uri(features.side_uri, slide_id))):
            return ""
        pixels = simplejpeg.decode_jpeg(content, min_width=side)
        scale = min(1, side / max(pixels.shape))
        height, width = (max(1, round(length * scale)) for length in pixels.shape[:2])
        return jpeg_uri(shrink(pixels, width, height), quality=55)

    with ThreadPoolExecutor(_READERS) as pool:
        uris = list(pool.map(small, tiled))
    within = np.cumsum([len(uri) for uri in uris]) <= MASK_BYTES
    return {
        slide: uri for slide, uri, fits in zip(tiled, uris, within, strict=True) if uri and fits
    }
