"""The verb `predict`."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import patient_id_of, short_hash
from eigenslide.core.locations import absolute, remove_folder
from eigenslide.core.progress import track
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.core.slide_table import SlideTable
from eigenslide.pipelines.embed import embed_sources, find_slides
from eigenslide.pipelines.embedding.work import Target
from eigenslide.pipelines.sources.listing import Rejected, SlideSource
from eigenslide.serving.settings import PredictSettings
from eigenslide.serving.stored import NO_PATIENT, PatientRule, StoredPatient, patients_in
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import SIDE_FOLDER, Failure, SlideRecord
from eigenslide.training.cohorts.patients import read_clinical
from eigenslide.training.evaluation.predictions import write_answers
from eigenslide.training.model.predictor import Answer, Predictor, encoder_of, slide_recipe
from eigenslide.training.model.trained import Query, TrainedModel
from eigenslide.training.registry.models import load_model

log = logging.getLogger(__name__)


class Prediction(Answer):
    patient_id: str


class PredictReport(Frozen):
    model: str
    version: int | None
    task: str
    threshold: float | None
    predictions: list[Prediction]
    no_tissue: list[str]
    failures: list[Failure]
    incomplete: list[str]
    """Patients who have tiles, but no score because another of their slides failed."""
    too_little_tissue: list[str]
    """Patients who have tiles, but fewer than the model needs."""
    left_out: dict[str, str]
    """Slides of another kind than the model learned from, each with the reason."""
    out: str | None


@verb(PredictSettings)
def predict(settings: PredictSettings) -> PredictReport:
    """Score each patient on all of their tiles. Too few, or a failed slide, give no score."""
    if settings.source is None and settings.features is None:
        raise InputError("give the slides to score, or a feature set with --features")
    _check_out(settings)
    workspace = Workspace.of(settings)
    model = load_model(settings.model, workspace)
    query_of = _queries(model, settings)
    store = FeatureStore(workspace.store_uri)
    rule = PatientRule.of(model, settings, SlideTable(settings.slide_table))
    if settings.source is None:
        features = store.open(str(settings.features))
        model.check_recipe(features.recipe, features=features.name)
        records, left_out = rule.apply(features.slides(), features.grouping.read())
        _refuse_without_patients(records)
    else:
        features, records, left_out = _embed(settings.source, model, rule, store, settings)
    failed = [record for record in records if record.state == "failed"]
    patients = [patient for patient in patients_in(features, records).values() if patient.done]
    predictor = Predictor(model, least_tiles=settings.least_tiles)
    whole = [patient for patient in patients if not patient.failed]
    answers = _score(predictor, whole, query_of)
    predictions = [answer for answer in answers if not answer.not_scored]
    if settings.out:
        _write(predictions, model, settings.out)
    if settings.features is None:
        remove_folder(features.store_uri)
    return PredictReport(
        model=model.name,
        version=model.version,
        task=model.task.name,
        threshold=model.threshold,
        predictions=predictions,
        no_tissue=[record.slide_id for record in records if record.state == "no tissue"],
        failures=[Failure(slide_id=record.slide_id, reason=record.reason) for record in failed],
        incomplete=[patient.id for patient in patients if patient.failed],
        too_little_tissue=[answer.patient_id for answer in answers if answer.not_scored],
        left_out=left_out,
        out=settings.out,
    )


def _refuse_without_patients(records: Sequence[SlideRecord]) -> None:
    if records and all(record.reason == NO_PATIENT for record in records):
        raise InputError(f"{some_of(record.slide_id for record in records)}: {NO_PATIENT}")


def _check_out(settings: PredictSettings) -> None:
    if settings.out is None:
        return
    inputs = settings.clinical, settings.source, settings.slide_table
    if absolute(settings.out) in map(absolute, filter(None, inputs)):
        raise InputError(f"--out would overwrite the input {settings.out!r}; name another file")
    if Path(settings.out).is_dir():
        raise InputError(f"--out names the folder {settings.out!r}; name a CSV file")


def _queries(model: TrainedModel, settings: PredictSettings) -> Callable[[str], Query]:
    """What is known and asked of each patient."""
    model.check(asked := Query(horizons=settings.horizon, top_tiles=settings.top_tiles))
    names, prior = [covariate.name for covariate in model.covariates], model.prior
    if settings.clinical is None:
        return lambda _: asked
    read = partial(read_clinical, settings.clinical, id_column=settings.id_column)
    if prior:
        (values,) = read([settings.clinical_column or prior.column], sides=prior.sides)
        return lambda patient: replace(asked, clinical_value=values.get(patient))
    if names and settings.clinical_column:
        raise InputError("--clinical-column is for a prior; covariates are found by their names")
    if not names:
        log.info("model %r has no prior or covariates, so --clinical isn't used", model.name)
    columns = dict(zip(names, read(names) if names else (), strict=True))
    return lambda patient: replace(
        asked, covariates={name: values.get(patient) for name, values in columns.items()}
    )


def _embed(
    source: str,
    model: TrainedModel,
    rule: PatientRule,
    store: FeatureStore,
    settings: PredictSettings,
) -> tuple[FeatureSet, list[SlideRecord], dict[str, str]]:
    """A feature set of the model's recipe, and the slides in it of the source's patients."""
    started, recipe = time.time(), model.recipe
    tiling, _ = slide_recipe(model)
    sources = find_slides(source, settings, tile_px=tiling.tile_px)
    if sources.have_regions and not tiling.annotated_regions:
        raise InputError(f"model {model.name!r} learned from whole slides; leave out the regions")
    rule = replace(rule, needs_patients=rule.needs_patients and not sources.patients_stated)
    found: list[SlideSource | Rejected] = [*sources.slides, *sources.rejected]
    offered = {
        s.slide_id: SlideRecord(slide_id=s.slide_id, patient_id=s.patient_id or s.slide_id)
        for s in found
    }
    encoder = encoder_of(model, store.uri, weights=settings.weights)
    if settings.features is None:
        usable, _ = rule.apply(list(offered.values()), {})
        _refuse_without_patients(usable)
        wanted = {record.slide_id for record in usable if record.state == "done"}
        sources = replace(sources, slides=[s for s in sources.slides if s.slide_id in wanted])
        # Named for the job, so that an interrupted one resumes.
        job = short_hash(absolute(source), model.name, recipe.model_dump_json())
        store = FeatureStore(f"{store.uri}/{SIDE_FOLDER}/predictions/{job}")
    features = store.create(settings.features or "prediction", recipe)
    report = embed_sources(sources, [Target(encoder, features)], settings, started=started)
    records = offered | {record.slide_id: record for record in features.slides()}
    # The set may still hold the rows of a file that has since been replaced by one that fails.
    for failure in report.failures:
        failed = {"state": "failed", "reason": failure.reason}
        records[failure.slide_id] = records[failure.slide_id].model_copy(update=failed)
    # A scratch set may hold slides of an interrupted job that the source has since lost.
    known = [r for r in records.values() if settings.features or r.slide_id in offered]
    kept, left_out = rule.apply(known, features.grouping.read())
    patients = {patient_id_of(r.patient_id) for r in kept if r.slide_id in offered}
    return (
        features,
        [record for record in kept if patient_id_of(record.patient_id) in patients],
        {s: why for s, why in left_out.items() if s in offered or patient_id_of(s) in patients},
    )


def _score(
    predictor: Predictor,
    patients: Sequence[StoredPatient],
    query_of: Callable[[str], Query],
) -> list[Prediction]:
    answers = []
    with track("Scoring", total=len(patients), unit="patients") as meter:
        for patient in patients:
            answer = patient.answer(predictor, query_of(patient.id))
            answers.append(Prediction(patient_id=patient.id, **dict(answer)))
            meter.advance()
    model = predictor.model
    if absent := [answer.patient_id for answer in answers if answer.clinical_absent]:
        wanted = (
            model.prior.column if model.prior else " or ".join(c.name for c in model.covariates)
        )
        log.info("no %s from --clinical for %s, so it counts as unknown", wanted, some_of(absent))
    return answers


def _write(predictions: Sequence[Prediction], model: TrainedModel, uri: str) -> None:
    after = ["slides", "tiles"]
    after += ["unlike_training"] if model.detector else []
    after += ["clinical_absent"] if model.prior or model.covariates else []
    answers = map(dict, predictions)
    write_answers(uri, model.task, answers, before=["patient_id"], after=[*after, "trained_on"])
