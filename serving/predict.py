"""The verb `predict`."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from eigenslide.pipelines.embed import embed_sources, find_slides
from eigenslide.pipelines.embedding.work import Target
from eigenslide.serving.settings import PredictSettings
from eigenslide.serving.stored import StoredPatient, patients_in
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import SIDE_FOLDER, short_hash
from eigenslide.store.locations import absolute, remove_folder
from eigenslide.store.progress import track
from eigenslide.store.recipe import Frozen
from eigenslide.store.records import Failure, SlideRecord
from eigenslide.store.settings import verb
from eigenslide.store.tables import write_csv
from eigenslide.store.workspace import Workspace
from eigenslide.training.cohorts.clinical import read_clinical
from eigenslide.training.model import TrainedModel
from eigenslide.training.model_encoder import encoder_of, slide_recipe
from eigenslide.training.predictor import Answer, Predictor
from eigenslide.training.registry import load_model

log = logging.getLogger(__name__)


class Prediction(Answer):
    patient_id: str


class PredictReport(Frozen):
    model: str
    version: int | None
    threshold: float | None
    predictions: list[Prediction]
    no_tissue: list[str]
    failures: list[Failure]
    incomplete: list[str]
    """Patients who have tiles, but no score because another of their slides failed."""
    too_little_tissue: list[str]
    """Patients who have tiles, but fewer than the model needs."""
    out: str | None


@verb(PredictSettings)
def predict(settings: PredictSettings) -> PredictReport:
    """Score each patient on all of their tiles. Too few, or a failed slide, give no score."""
    if settings.source is None and settings.features is None:
        raise InputError("give the slides to score, or a feature set with --features")
    _check_out(settings)
    workspace = Workspace.of(settings)
    model = load_model(settings.model, workspace)
    clinical = _clinical_values(model, settings)
    store = FeatureStore(workspace.store_uri)
    if settings.source is None:
        features = store.open(str(settings.features))
        model.check_recipe(features.recipe, features=features.name)
        records = features.slides()
    else:
        features, records = _embed(settings.source, model, store, settings)
    failed = [record for record in records if record.state == "failed"]
    patients = [patient for patient in patients_in(features, records).values() if patient.done]
    predictor = Predictor(model, least_tiles=settings.least_tiles)
    whole = [patient for patient in patients if not patient.failed]
    answers = _score(predictor, whole, clinical, settings.top_tiles)
    predictions = [answer for answer in answers if not answer.not_scored]
    if settings.out:
        _write(predictions, model, settings.out)
    if settings.features is None:
        remove_folder(features.store_uri)
    return PredictReport(
        model=model.name,
        version=model.version,
        threshold=model.threshold,
        predictions=predictions,
        no_tissue=[record.slide_id for record in records if record.state == "no tissue"],
        failures=[Failure(slide_id=record.slide_id, reason=record.reason) for record in failed],
        incomplete=[patient.id for patient in patients if patient.failed],
        too_little_tissue=[answer.patient_id for answer in answers if answer.not_scored],
        out=settings.out,
    )


def _check_out(settings: PredictSettings) -> None:
    if settings.out is None:
        return
    if absolute(settings.out) in map(absolute, filter(None, (settings.clinical, settings.source))):
        raise InputError(f"--out would overwrite the input {settings.out!r}; name another file")
    if Path(settings.out).is_dir():
        raise InputError(f"--out names the folder {settings.out!r}; name a CSV file")


def _clinical_values(model: TrainedModel, settings: PredictSettings) -> Mapping[str, str | None]:
    if model.prior is None:
        if settings.clinical:
            log.info("model %r has no prior, so the clinical table isn't used", model.name)
        return {}
    if settings.clinical is None:
        return {}
    return read_clinical(
        settings.clinical,
        column=settings.clinical_column or model.prior.column,
        sides=model.prior.sides,
        id_column=settings.id_column,
    )


def _embed(
    source: str, model: TrainedModel, store: FeatureStore, settings: PredictSettings
) -> tuple[FeatureSet, list[SlideRecord]]:
    """The source's slides in a feature set of the model's recipe."""
    started, recipe = time.time(), model.recipe
    tiling, _ = slide_recipe(model)
    sources = find_slides(source, settings, tile_px=tiling.tile_px)
    if sources.have_regions and not tiling.annotated_regions:
        raise InputError(f"model {model.name!r} learned from whole slides; leave out the regions")
    encoder = encoder_of(model, store.uri, weights=settings.weights)
    if settings.features is None:
        # Named for the job, so that an interrupted one resumes.
        job = short_hash(absolute(source), model.name, recipe.model_dump_json())
        store = FeatureStore(f"{store.uri}/{SIDE_FOLDER}/predictions/{job}")
    features = store.create(settings.features or "prediction", recipe)
    report = embed_sources(sources, [Target(encoder, features)], settings, started=started)
    stored = {record.slide_id: record for record in features.slides()}
    records = {slide.slide_id: stored[slide.slide_id] for slide in sources.slides}
    records |= {
        slide.slide_id: SlideRecord(slide_id=slide.slide_id, patient_id=slide.patient_id)
        for slide in sources.rejected
    }
    # The set may still hold the rows of a file that has since been replaced by one that fails.
    for failure in report.failures:
        failed = {"state": "failed", "reason": failure.reason}
        records[failure.slide_id] = records[failure.slide_id].model_copy(update=failed)
    return features, list(records.values())


def _score(
    predictor: Predictor,
    patients: Sequence[StoredPatient],
    clinical: Mapping[str, str | None],
    top_tiles: int,
) -> list[Prediction]:
    answers = []
    with track("Scoring", total=len(patients), unit="patients") as meter:
        for patient in patients:
            answer = patient.answer(predictor, clinical.get(patient.id), top_tiles=top_tiles)
            answers.append(Prediction(patient_id=patient.id, **dict(answer)))
            meter.advance()
    prior = predictor.model.prior
    if prior and (absent := [a.patient_id for a in answers if a.clinical_absent]):
        log.info(
            "no %s from --clinical for %s, so it counts as unknown", prior.column, some_of(absent)
        )
    return answers


def _write(predictions: Sequence[Prediction], model: TrainedModel, uri: str) -> None:
    columns = ["patient_id", "probability", "prediction", "image_probability", "slides", "tiles"]
    columns += ["unlike_training"] if model.reference else []
    columns += ["clinical_absent"] if model.prior else []
    classes = model.classes if len(model.classes) > 2 else ()
    write_csv(
        uri,
        [*columns, *(f"probability_{name}" for name in classes)],
        (
            [*(getattr(row, name) for name in columns), *map(row.probabilities.get, classes)]
            for row in predictions
        ),
    )
