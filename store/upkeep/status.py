"""The verbs `store list` and `store status`."""

from collections import Counter

from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.recipe import Frozen, Recipe
from eigenslide.store.records import SlideRecord
from eigenslide.store.settings import verb
from eigenslide.store.upkeep.settings import ListSettings, StatusSettings


class SetSummary(Frozen):
    name: str
    patients: int
    slides: int
    tiles: int
    recipe: Recipe
    tags: list[str]


class Listing(Frozen):
    store: str
    sets: list[SetSummary]


class SetStatus(Frozen):
    name: str
    counts: dict[str, int]
    slides: list[SlideRecord]


class Status(Frozen):
    sets: list[SetStatus]


@verb(ListSettings)
def store_list(settings: ListSettings) -> Listing:
    """The feature sets, with their sizes, recipes and tags."""
    store, sets = FeatureStore.of(settings), []
    for features in map(store.open, store.names()):
        table = features.table()
        summary = SetSummary(
            name=features.name,
            patients=len(features.patients()),
            slides=len(features.inventory.slides(table)),
            tiles=table.count_rows(),
            recipe=features.recipe,
            tags=sorted(table.tags.list()),
        )
        sets.append(summary)
    return Listing(store=store.uri, sets=sets)


@verb(StatusSettings)
def store_status(settings: StatusSettings) -> Status:
    """Each slide as done, without tissue or failed, with the reason."""
    store, sets = FeatureStore.of(settings), []
    for features in store.open_each(settings.features):
        slides = (store.open(features.name, settings.tag) if settings.tag else features).slides()
        counts = {"done": 0, "no tissue": 0, "failed": 0} | Counter[str](r.state for r in slides)
        sets.append(SetStatus(name=features.name, counts=counts, slides=slides))
    return Status(sets=sets)
