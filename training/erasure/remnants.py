"""What a purge can't erase, as exactly as it can tell."""

from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

from eigenslide.pipelines import finetuned_places
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.identifiers import content_of, loose_id, patient_id_of
from eigenslide.store.locations import is_remote
from eigenslide.store.recipe import Frozen
from eigenslide.store.records import SlideRecord
from eigenslide.store.upkeep.unwanted import Unwanted
from eigenslide.store.workspace import Workspace
from eigenslide.training.erasure import files
from eigenslide.training.erasure.mentions import Mentions
from eigenslide.training.erasure.records import OWN_FOLDERS, Records
from eigenslide.training.model import fingerprint


class Remnant(Frozen):
    what: str
    where: list[str] = []
    """Empty if eigenslide can't know."""


def in_store(
    left: Mapping[FeatureSet, Sequence[SlideRecord]], gone: Sequence[SlideRecord], erased: Unwanted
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


def in_workspace(
    workspace: Workspace, mentions: Mentions, records: Records
) -> dict[str, list[str]]:
    spared = {workspace.root / name for name in OWN_FOLDERS} | {Path(workspace.store_uri).resolve()}
    others = files.others_that_name(workspace, mentions, spared=spared)
    outage = [records.outage] if records.outage else []
    return {
        "Your own files in the workspace that name them": list(map(str, others)),
        "MLflow runs of other stores or of deleted sets that use these ids": records.foreign_runs,
        "All that the tracking server holds; purge them again once it answers": outage,
    }


def listed(known: Mapping[str, list[str]], workspace: Workspace) -> list[Remnant]:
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
            encoder = finetuned_places.kept_in(features.store_uri, features.recipe)
            yield encoder or f"feature set {features.name}"
