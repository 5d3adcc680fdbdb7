"""The verb `store delete`, which must know what the workspace made of the store's patients."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path

from eigenslide.core.errors import EigenslideError, InputError, some_of
from eigenslide.core.identifiers import content_of, fingerprint, loose_id, patient_id_of
from eigenslide.core.locations import is_remote, remove_folder
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.pipelines.encoders.finetuned import kept_in
from eigenslide.store.erased import Erased, content_mark, patient_mark, slide_mark
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import SlideRecord
from eigenslide.store.upkeep.purge import (
    DeleteRequest,
    PurgePlan,
    grouped_slides,
    patient_aliases,
    remove_leftovers,
    requests_by_set,
)
from eigenslide.store.upkeep.settings import DeleteSettings
from eigenslide.training.erasure.mentions import Mentions, Redactor
from eigenslide.training.erasure.records import OWN_FOLDERS, WorkspaceRecords, others_that_name
from eigenslide.training.registry.models import models_of, models_trained_on

BySet = Mapping[FeatureSet, Sequence[SlideRecord]]


class Remnant(Frozen):
    """Something that a purge can't erase."""

    what: str
    where: list[str] = []
    """Empty if eigenslide can't know."""


class Deleted(Frozen):
    slides: dict[str, list[str]]
    """For each feature set, the slides that were deleted."""
    purged: bool
    tags_removed: list[str] = []
    models: list[str] = []
    """The registered versions that learned from them."""
    files_rewritten: list[str] = []
    """MLflow's tables, findings and reports."""
    files_removed: list[str] = []
    """Reports, heatmaps and server jobs."""
    beyond_reach: list[Remnant] = []


@verb(DeleteSettings)
def store_delete(settings: DeleteSettings) -> Deleted:
    """Delete slides or patients from every feature set, or from the one that is named."""
    store, workspace = FeatureStore.of(settings), Workspace.of(settings)
    asked = DeleteRequest(set(settings.slide), set(settings.patient))
    if settings.whole_set == bool(asked.slides or asked.patients):
        raise InputError("say what to delete: --slide, --patient, or --features with --whole-set")
    if settings.whole_set:
        return _delete_set(store, settings.features, workspace)
    names = [features.name for features in store.open_each(settings.features)]
    every = requests_by_set(store.open_each(None), asked)
    requests = {features: own for features, own in every.items() if features.name in names}
    held = {features: grouped_slides(features) for features in every}
    if settings.purge:
        return _purge(store, workspace, asked, requests, held)
    gone = {f: [r for r in held[f] if r.slide_id in own.slides] for f, own in requests.items()}
    found = [record for records in gone.values() for record in records]
    unknown = _unknown(asked, found)
    _refuse([*unknown.slides, *unknown.patients])
    gone = {features: records for features, records in gone.items() if records}
    models = _models(workspace, gone, found)
    for features, records in gone.items():
        features.deleted.add(records)
        features.delete({record.slide_id for record in records})
    slides = {
        features.name: sorted({r.slide_id for r in records}) for features, records in gone.items()
    }
    return Deleted(slides=slides, purged=False, models=models)


def _purge(
    store: FeatureStore,
    workspace: Workspace,
    asked: DeleteRequest,
    requests: Mapping[FeatureSet, DeleteRequest],
    held: BySet,
) -> Deleted:
    plans = {features: PurgePlan(features, own) for features, own in requests.items()}
    gone = {features: found.records for features, found in plans.items() if found.pairs}
    all_gone = [record for records in gone.values() for record in records]
    left = {
        f: [r for r in records if f not in plans or r.slide_id not in plans[f].slides]
        for f, records in held.items()
    }
    slides = set(asked.slides).union(*(found.slides for found in plans.values()))
    redactor = _redactor(asked.patients, slides, all_gone, left)

    def is_on_record(name: str) -> bool:
        """A patient of the label table may have no slide, and still be named in a run."""
        alone = _redactor({name}, set(), [], left)
        return bool(WorkspaceRecords(workspace, alone, slides={name}, sets=store.names()))

    erased = Erased(store.uri)
    marks, unknown = erased.marks(), _unknown(asked, all_gone)
    strangers = [patient for patient in unknown.patients if patient_mark(patient) not in marks]
    _refuse(
        [slide for slide in unknown.slides if slide_mark(slide) not in marks]
        + [patient for patient in strangers if not is_on_record(patient)]
    )

    records = WorkspaceRecords(workspace, redactor, slides=slides, sets=store.names())
    known = _remnants_in_store(left, all_gone, DeleteRequest(slides, asked.patients))
    try:
        models = [] if records.outage else _models(workspace, plans, all_gone, also=asked.patients)
    except EigenslideError as error:
        models, known["Models that may have learned from them, but can't be read"] = (
            [],
            [str(error)],
        )
    erased.add([*map(patient_mark, asked.patients), *map(slide_mark, slides)])
    erased.add({content_mark(record.digest) for record in all_gone if record.digest})
    # The store goes last: it alone knows their slides, should this have to be run again.
    rewritten, removed = records.erase()
    remove_folder(str(workspace.root / "search"))
    remove_leftovers(store)
    tags = [f"{features.name}@{tag}" for features, found in plans.items() for tag in found.erase()]
    known["Models whose weights learned from them, and that keep hashes of their ids"] = models
    known["Patients of whom the store knows no slide; name any that it holds with --slide"] = (
        sorted(strangers)
    )
    known |= _remnants_in_workspace(workspace, redactor.named, records)
    return Deleted(
        slides={features.name: sorted(plans[features].slides) for features in gone},
        purged=True,
        tags_removed=tags,
        models=models,
        files_rewritten=rewritten,
        files_removed=removed,
        beyond_reach=_all_remnants(known, workspace),
    )


def _redactor(
    patients: Set[str], slides: Set[str], gone: Sequence[SlideRecord], left: BySet
) -> Redactor:
    """A patient's id goes if it was asked for, or with their last slide."""
    records = [record for own in left.values() for record in own]
    staying = {name for record in records for name in patient_aliases(record.patient_id)}
    owners = {name for record in gone for name in patient_aliases(record.patient_id)}
    named = set(patients) | ((owners | slides) - staying)
    kept = staying | {record.slide_id for record in records}
    return Redactor(Mentions(named, kept), Mentions(named | owners | slides, kept))


def _unknown(asked: DeleteRequest, found: Sequence[SlideRecord]) -> DeleteRequest:
    slides = {record.slide_id for record in found}
    patients = {name for record in found for name in patient_aliases(record.patient_id)}
    # A slide that was stored without a patient answers to its own id, whoever's it is.
    return DeleteRequest(asked.slides - slides, asked.patients - patients - slides)


def _refuse(unknown: Sequence[str]) -> None:
    if unknown:
        raise InputError(f"the store holds no {some_of(sorted(unknown))}, so nothing was deleted")


def _models(
    workspace: Workspace,
    sets: Iterable[FeatureSet],
    records: Sequence[SlideRecord],
    *,
    also: Iterable[str] = (),
) -> list[str]:
    patients = {record.patient_id for record in records}.union(also)
    contents = {content_of(record.digest) for record in records}
    return sorted(
        uri
        for features in sets
        for uri in models_trained_on(workspace, features.name, patients=patients, contents=contents)
    )


def _delete_set(store: FeatureStore, name: str | None, workspace: Workspace) -> Deleted:
    if name is None:
        raise InputError("--whole-set needs the set's name in --features")
    features = store.open(name)
    if models := models_of(workspace, name):
        raise InputError(f"{some_of(models)} learned from {name!r}; delete those versions first")
    slides = [record.slide_id for record in features.slides()]
    remove_folder(features.side_uri)
    remove_folder(features.uri)
    return Deleted(slides={name: slides}, purged=True)


def _remnants_in_store(
    left: Mapping[FeatureSet, Sequence[SlideRecord]],
    gone: Sequence[SlideRecord],
    erased: DeleteRequest,
) -> dict[str, list[str]]:
    contents = {content_of(record.digest) for record in gone if record.digest}
    patients = {patient_id_of(record.patient_id) for record in gone}
    hashes = set(map(fingerprint, [*contents, *map(loose_id, patients)]))
    return {
        "The files that the slides came from": sorted({r.source for r in gone if r.source}),
        "Slides with the same id, patient or content, which weren't asked for": [
            f"{features.name}: {r.slide_id}"
            for features, records in left.items()
            for r in records
            if erased.covers(r.slide_id, r.patient_id) or content_of(r.digest) in contents
        ],
        "Fine-tuned encoders and probes that learned from them, and keep hashes of their ids": [
            *dict.fromkeys(_learners(list(left), hashes))
        ],
    }


def _remnants_in_workspace(
    workspace: Workspace, mentions: Mentions, records: WorkspaceRecords
) -> dict[str, list[str]]:
    spared = {workspace.root / name for name in OWN_FOLDERS} | {Path(workspace.store_uri).resolve()}
    others = others_that_name(workspace, mentions, spared=spared)
    outage = [records.outage] if records.outage else []
    return {
        "Your own files in the workspace that name them": list(map(str, others)),
        "MLflow runs of other stores or of deleted sets that use these ids": records.foreign_runs,
        "All that the tracking server holds; purge them again once it answers": outage,
    }


def _all_remnants(known: Mapping[str, list[str]], workspace: Workspace) -> list[Remnant]:
    """Those of `known` that exist, and then those that may."""
    unknown = [
        "Clinical tables, manifests, exports, and files written with --out",
        "The jobs of a server whose --jobs lies elsewhere, and other workspaces on this store",
        "Backups, snapshots, and the logs of Ray and of servers outside the workspace",
    ]
    remnants = [Remnant(what=what, where=where) for what, where in known.items() if where]
    if is_remote(workspace.store_uri):
        what = "Earlier versions of objects, if the bucket keeps them"
        remnants.append(Remnant(what=what, where=[workspace.store_uri]))
    return remnants + [Remnant(what=what) for what in unknown]


def _learners(sets: Sequence[FeatureSet], hashes: Set[str]) -> Iterator[str]:
    for features in sets:
        folds = features.recipe.folds
        if folds and not hashes.isdisjoint([*folds.patients, *folds.slides]):
            encoder = kept_in(features.store_uri, features.recipe)
            yield encoder or f"feature set {features.name}"
