"""The verb `heatmap`: tile scores as a picture over the slide, and as objects for QuPath."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from joblib import cpu_count

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import write_file
from eigenslide.core.progress import track
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.core.slide_table import SlideTable
from eigenslide.core.tables import write_csv
from eigenslide.pipelines.pictures import slide_picture, tile_pictures
from eigenslide.pipelines.slides.reader import WHITE, Pixels
from eigenslide.pipelines.slides.slide import open_slide
from eigenslide.pipelines.sources import discover
from eigenslide.serving.settings import HeatmapSettings
from eigenslide.serving.stored import PatientRule, StoredPatients
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import SlideRecord
from eigenslide.store.sidecars import file_name_of
from eigenslide.training.model.predictor import ScoredSlide, best_first
from eigenslide.training.registry.models import load_model

OVERLAY_PX = 2048
TOP_TILE_PX = 224

_OPACITY = 0.5
_TILES_IN_A_ROW, _GAP_PX = 4, 4
# The map's two ends are both dark, and over tissue they would look alike.
_SHADES = np.linspace(24, 232, 256).astype(np.uint8)
_PALETTE = cv2.applyColorMap(_SHADES[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1]

log = logging.getLogger(__name__)

_MAX_BAGS_AT_ONCE = 4


def overlay_png(slide: ScoredSlide) -> bytes:
    """The picture spans level 0 exactly, so it has no margin and no legend."""
    side = _side_of(slide)
    extent = np.array(slide.record.size_level0 or slide.coords.max(axis=0) + side)
    size = np.maximum(1, np.rint(extent * min(1, OVERLAY_PX / extent.max()))).astype(int)
    width, height = size.tolist()
    tissue = slide_picture(slide.record, width, height) if slide.record.size_level0 else None
    picture = np.full((height, width, 3), WHITE, np.uint8) if tissue is None else tissue

    painted, covered = np.zeros_like(picture), np.zeros((height, width), np.uint8)
    starts = np.maximum(0, slide.coords * size / extent).astype(int).tolist()
    stops = np.maximum(0, np.ceil((slide.coords + side) * size / extent)).astype(int).tolist()
    colours = _colours(slide)
    # Where tiles share a pixel, the hotter one shows.
    for tile in np.argsort(slide.scores).tolist():
        area = np.s_[starts[tile][1] : stops[tile][1], starts[tile][0] : stops[tile][0]]
        painted[area], covered[area] = colours[tile], 1
    if tissue is not None:
        grey = cv2.cvtColor(cv2.cvtColor(tissue, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        cv2.addWeighted(painted, _OPACITY, grey, 1 - _OPACITY, 0, dst=painted)
    cv2.copyTo(painted, covered, picture)
    return _png(picture)


def geojson(slide: ScoredSlide) -> bytes:
    """A square for each tile, in level-0 pixels, with its score as a measurement."""
    side = round(_side_of(slide))
    corners = slide.coords - slide.record.origin_level0
    tiles = zip(corners.tolist(), slide.scores.tolist(), _colours(slide).tolist(), strict=True)
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [
                    [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
                ],
            },
            "properties": {"objectType": "tile", "color": colour, "measurements": {"score": score}},
        }
        for (x, y), score, colour in tiles
    ]
    collection = {"type": "FeatureCollection", "features": features}
    return json.dumps(collection, separators=(",", ":")).encode()


def contact_sheet_png(tiles: Sequence[Pixels]) -> bytes:
    step = TOP_TILE_PX + _GAP_PX
    rows, columns = -(-len(tiles) // _TILES_IN_A_ROW), min(len(tiles), _TILES_IN_A_ROW)
    sheet = np.full((rows * step - _GAP_PX, columns * step - _GAP_PX, 3), WHITE, np.uint8)
    for place, tile in enumerate(tiles):
        top, left = (step * each for each in divmod(place, _TILES_IN_A_ROW))
        sheet[top : top + TOP_TILE_PX, left : left + TOP_TILE_PX] = tile
    return _png(sheet)


class Format(NamedTuple):
    draw: Callable[[ScoredSlide], bytes]
    media_type: str


FORMATS = {
    "png": Format(overlay_png, "image/png"),
    "geojson": Format(geojson, "application/geo+json"),
}


def _side_of(slide: ScoredSlide) -> float:
    if slide.record.tile_level0 is None:
        raise InputError(
            f"the tiles of {slide.record.slide_id!r} came without their places on a slide, so "
            "they can't be drawn on one"
        )
    return slide.record.tile_level0


def _colours(slide: ScoredSlide) -> Pixels:
    return np.asarray(_PALETTE[np.rint(255 * slide.heat).astype(int)], np.uint8)


def _png(picture: Pixels) -> bytes:
    return cv2.imencode(".png", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))[1].tobytes()


class Heatmap(Frozen):
    slide_id: str
    patient_id: str
    scale: tuple[float, float]
    """The tile scores of the coldest and the hottest colour."""
    files: dict[str, str]


class Heatmaps(Frozen):
    folder: str
    heatmaps: list[Heatmap]


@verb(HeatmapSettings)
def heatmap(settings: HeatmapSettings) -> Heatmaps:
    """Each tile is scored within its patient's whole bag, as it is for a prediction."""
    workspace = Workspace.of(settings)
    model = load_model(settings.model, workspace)
    features = FeatureStore.of(settings).open(settings.features or model.spec.lineage.features)
    model.check_recipe(features.recipe, features=features.name)
    rule = PatientRule.of(model, settings, SlideTable(settings.slide_table))
    stored = StoredPatients(features, replace(rule, needs_patients=False))
    class_index = model.class_index(settings.class_name)
    wanted = _wanted(stored, settings)
    sources = (
        {s.slide_id: s.uri for s in discover(settings.source).slides} if settings.source else {}
    )
    folder = settings.out or str(workspace.folder("heatmaps") / model.name)

    def draw_patient(patient_id: str) -> list[Heatmap]:
        patient = stored.patient(patient_id)
        scored = patient.scored_slides(model, class_index=class_index)
        own = (slide for slide in scored if slide.record.slide_id in wanted[patient_id])
        located = (replace(slide, record=_moved(slide.record, sources)) for slide in own)
        return [_draw(slide, patient.features, folder, settings.top_tiles) for slide in located]

    drawn: list[Heatmap] = []
    with (
        track("Drawing", total=sum(map(len, wanted.values())), unit="slides") as meter,
        ThreadPoolExecutor(min(cpu_count(), _MAX_BAGS_AT_ONCE)) as pool,
    ):
        for heatmaps in pool.map(draw_patient, wanted):
            drawn += heatmaps
            meter.advance(len(heatmaps))
    if settings.top_tiles and (unseen := [h.slide_id for h in drawn if "top_tiles" not in h.files]):
        log.info("no pixels of %s could be read; --source says where they are", some_of(unseen))
    return Heatmaps(folder=folder, heatmaps=drawn)


def _wanted(stored: StoredPatients, settings: HeatmapSettings) -> dict[str, set[str]]:
    """The slides to draw, by patient."""
    patients = [stored.patient(each) for each in settings.patient]
    wanted = {p.id: {record.slide_id for record in p.done} for p in patients}
    if blank := [patient_id for patient_id, slides in wanted.items() if not slides]:
        raise InputError(f"there are no tiles of {some_of(blank)}; `store status` says why")
    for slide_id in settings.slide:
        wanted.setdefault(stored.patient_of(slide_id).id, set()).add(slide_id)
    return wanted or {p.id: {record.slide_id for record in p.done} for p in stored if p.done}


def _moved(record: SlideRecord, sources: Mapping[str, str]) -> SlideRecord:
    if (source := sources.get(record.slide_id)) is None:
        return record
    size = record.size_level0
    if size is None and record.tile_level0:
        with open_slide(source, mpp=record.mpp or 1) as slide:
            size = slide.size_level0
    return record.model_copy(update={"source": source, "size_level0": size})


def _draw(slide: ScoredSlide, features: FeatureSet, folder: str, top_tiles: int) -> Heatmap:
    record, name = slide.record, file_name_of(slide.record.slide_id)
    files = {"csv": f"{folder}/{name}.csv"}
    ranked = best_first(slide.scores)
    rows = zip(*slide.coords[ranked].T.tolist(), slide.scores[ranked].tolist(), strict=True)
    write_csv(files["csv"], ("x", "y", "score"), rows)
    for suffix, (draw, _) in FORMATS.items() if record.tile_level0 else ():
        files[suffix] = f"{folder}/{name}.{suffix}"
        write_file(files[suffix], draw(slide))
    top = ranked[:top_tiles]
    if len(top) and (pictures := tile_pictures(features, record, top, TOP_TILE_PX)):
        files["top_tiles"] = f"{folder}/top-tiles/{name}.png"
        tiles = [pictures[row] for row in top.tolist() if row in pictures]
        write_file(files["top_tiles"], contact_sheet_png(tiles))
    return Heatmap(
        slide_id=record.slide_id, patient_id=record.patient_id, scale=slide.scale, files=files
    )
