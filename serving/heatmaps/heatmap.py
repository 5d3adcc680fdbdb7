"""The verb `heatmap`."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from joblib import cpu_count

from eigenslide.pipelines.pictures import tile_pictures
from eigenslide.pipelines.slides import open_slide
from eigenslide.pipelines.sources import discover
from eigenslide.serving.heatmaps.drawing import FORMATS, TOP_TILE_PX, contact_sheet_png
from eigenslide.serving.settings import HeatmapSettings
from eigenslide.serving.stored import PatientRule, StoredPatients
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.locations import write_file
from eigenslide.store.masks import file_name_of
from eigenslide.store.progress import track
from eigenslide.store.recipe import Frozen
from eigenslide.store.records import SlideRecord
from eigenslide.store.settings import verb
from eigenslide.store.slide_table import SlideTable
from eigenslide.store.tables import write_csv
from eigenslide.store.workspace import Workspace
from eigenslide.training.registry import load_model
from eigenslide.training.tile_scores import ScoredSlide, best_first

log = logging.getLogger(__name__)

_MOST_BAGS_AT_ONCE = 4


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
        ThreadPoolExecutor(min(cpu_count(), _MOST_BAGS_AT_ONCE)) as pool,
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
