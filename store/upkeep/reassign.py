"""The verb `store reassign`."""

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import verb
from eigenslide.store.upkeep.settings import ReassignSettings


class Reassigned(Frozen):
    patient: str
    slides: dict[str, list[str]]
    """For each feature set, the slides that moved."""


@verb(ReassignSettings)
def store_reassign(settings: ReassignSettings) -> Reassigned:
    """Give slides to another patient. Later runs of `embed` and `import` keep the correction."""
    sets = FeatureStore.of(settings).open_each(settings.features)
    held = {
        features: sorted({record.slide_id for record in features.slides()} & {*settings.slide})
        for features in sets
    }
    if unknown := set(settings.slide).difference(*held.values()):
        raise InputError(f"there is no slide {some_of(sorted(unknown))}; see `store status`")
    moved = {features: slide_ids for features, slide_ids in held.items() if slide_ids}
    for features, slide_ids in moved.items():
        features.reassign(dict.fromkeys(slide_ids, settings.patient))
        features.refresh_indices()
    return Reassigned(patient=settings.patient, slides={f.name: ids for f, ids in moved.items()})
