"""The verbs `store tag` and `store delete`, which must know what registered models rely on."""

import re

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.feature_set import PIN_PREFIX, FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.identifiers import content_of
from eigenslide.store.layout import SIDE_FOLDER
from eigenslide.store.locations import remove_folder
from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import verb
from eigenslide.store.upkeep.purge import Traces, Unwanted, names_of
from eigenslide.store.upkeep.settings import DeleteSettings, TagSettings
from eigenslide.store.workspace import Workspace
from eigenslide.training.dependants import models_of, models_trained_on


class Tag(Frozen):
    features: str
    name: str
    version: int


class Tags(Frozen):
    tags: list[Tag]


class Deleted(Frozen):
    slides: dict[str, list[str]]
    """For each feature set, the slides that were deleted."""
    purged: bool
    tags_removed: list[str] = []
    models: list[str] = []
    """The registered versions that learned from them."""


@verb(TagSettings)
def store_tag(settings: TagSettings) -> Tags:
    """Add or remove a tag, and list the tags."""
    sets = FeatureStore.of(settings).open_each(settings.features)
    if settings.delete:
        _remove_tag(sets, settings.name, Workspace.of(settings))
    elif settings.name is not None:
        _add_tag(sets, settings.name)
    return Tags(
        tags=[
            Tag(features=features.name, name=name, version=tag["version"])
            for features in sets
            for name, tag in sorted(features.table().tags.list().items())
        ]
    )


def _add_tag(sets: list[FeatureSet], name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*(\.[\w-]+)*", name, re.ASCII) or name.endswith(".lock"):
        raise InputError(f"{name!r} can't name a tag; use letters, digits, '-', '_' and '.'")
    if name.startswith(PIN_PREFIX):
        raise InputError(f"tags that start with {PIN_PREFIX!r} are made by tune; choose another")
    if taken := [features.name for features in sets if name in features.table().tags.list()]:
        raise InputError(f"{some_of(taken)} has the tag {name!r} already; choose another")
    for table in (features.table() for features in sets):
        table.tags.create(name, table.version)


def _remove_tag(sets: list[FeatureSet], name: str | None, workspace: Workspace) -> None:
    tagged = [features for features in sets if name in features.table().tags.list()]
    if name is None or not tagged:
        raise InputError(f"there is no tag {name!r}; `store tag` lists them")
    pins = (pin for features in tagged for pin in models_of(workspace, features.name).items())
    if models := [uri for uri, tag in pins if tag == name]:
        raise InputError(f"{some_of(models)} learned from {name!r}; delete those versions first")
    for features in tagged:
        features.table().tags.delete(name)


@verb(DeleteSettings)
def store_delete(settings: DeleteSettings) -> Deleted:
    """Delete slides or patients from every feature set, or from the one that is named."""
    store, workspace = FeatureStore.of(settings), Workspace.of(settings)
    slides, patients = set(settings.slide), set(settings.patient)
    if settings.whole_set == bool(slides or patients):
        raise InputError("say what to delete: --slide, --patient, or --features with --whole-set")
    if settings.whole_set:
        return _delete_set(store, settings.features, workspace)
    sets = store.open_each(settings.features)
    unwanted = Unwanted(slides, patients)
    records = {
        each: [r for r in each.slides() if unwanted.covers(r.slide_id, r.patient_id)]
        for each in sets
    }
    traces = {each: Traces(each, unwanted) for each in sets if settings.purge}
    pairs = {each: {(r.slide_id, r.patient_id) for r in records[each]} for each in sets}
    pairs |= {each: found.pairs for each, found in traces.items()}
    unknown = slides - {slide_id for found in pairs.values() for slide_id, _ in found}
    unknown |= patients.difference(*(names_of(p) for found in pairs.values() for _, p in found))
    if unknown:
        raise InputError(f"the store holds no {some_of(sorted(unknown))}, so nothing was deleted")
    gone = {
        each: traces[each].slides if settings.purge else {r.slide_id for r in records[each]}
        for each in sets
        if pairs[each]
    }
    models = {
        uri
        for features in gone
        for uri in models_trained_on(
            workspace,
            features.name,
            patients=(patient_id for _, patient_id in pairs[features]),
            contents=(content_of(record.digest) for record in records[features]),
        )
    }
    tags = []
    for features, slide_ids in gone.items():
        if settings.purge:
            tags += [f"{features.name}@{tag}" for tag in traces[features].erase()]
        else:
            features.delete(slide_ids)
    if settings.purge:
        remove_folder(f"{store.uri}/{SIDE_FOLDER}/predictions")
        remove_folder(str(workspace.root / "search"))
    return Deleted(
        slides={features.name: sorted(slide_ids) for features, slide_ids in gone.items()},
        purged=settings.purge,
        tags_removed=tags,
        models=sorted(models),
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
