"""The verb `store report`."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simplejpeg
from matplotlib.axes import Axes

from eigenslide.pipelines.slides.resampling import shrink
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.locations import read_file, write_file
from eigenslide.store.masks import mask_uri
from eigenslide.store.recipe import Frozen
from eigenslide.store.records import SlideRecord
from eigenslide.store.settings import verb
from eigenslide.store.upkeep.settings import ReportSettings
from eigenslide.store.workspace import Workspace
from eigenslide.training.model_card import input_of
from eigenslide.training.reports.charts import chart
from eigenslide.training.reports.outliers import outliers
from eigenslide.training.reports.page import Grid, Picture, jpeg_uri, render

MOST_LISTED = 10_000
MASK_BYTES = 10_000_000

_LARGEST_MASK_PX, _SMALLEST_MASK_PX = 320, 96
_BYTES_PER_PX = 0.3
_READERS = 16


class CohortReport(Frozen):
    features: str
    report: str
    counts: dict[str, int]
    outliers: dict[str, list[str]]


@verb(ReportSettings)
def store_report(settings: ReportSettings) -> CohortReport:
    """Write the page, and return its findings."""
    features = FeatureStore.of(settings).open(settings.features)
    slides = features.slides()
    done = [record for record in slides if record.state == "done"]
    odd, counts = outliers(done), Counter[str](record.state for record in slides)
    # What needs a look comes first, so that it has its picture however large the cohort is.
    listed = sorted(slides, key=lambda r: (r.state == "done", r.slide_id not in odd))[:MOST_LISTED]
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
    return CohortReport(features=features.name, report=out, counts=counts, outliers=odd)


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
