"""The verb `store tag`, which must know what registered models rely on."""

import re

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.store.feature_set import PIN_PREFIX, FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.upkeep.settings import TagSettings
from eigenslide.training.registry.models import models_of


class Tag(Frozen):
    features: str
    name: str
    version: int


class Tags(Frozen):
    tags: list[Tag]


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
