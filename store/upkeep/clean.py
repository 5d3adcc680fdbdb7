"""The verbs that tidy a store: `clean` and `reassign`."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath

import lance
from lance.commit import CommitConflictError

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import list_files, remove_folder
from eigenslide.core.settings import Frozen, verb
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.lance_tables import open_table
from eigenslide.store.layout import SIDE_FOLDER
from eigenslide.store.upkeep.settings import CleanSettings, ReassignSettings

_ABANDONED_AFTER = timedelta(days=7)


class Cleaned(Frozen):
    features: list[str]
    bytes_freed: int
    tags_kept: list[str]


@verb(CleanSettings)
def store_clean(settings: CleanSettings) -> Cleaned:
    """Free the space of replaced and deleted slides. Tagged versions stay whole."""
    store = FeatureStore.of(settings)
    sets = store.open_each(settings.features)
    _remove_abandoned_attempts(store)
    age = timedelta(hours=settings.older_than_hours)
    return Cleaned(
        features=[features.name for features in sets],
        bytes_freed=sum(_clean(features, age) for features in sets),
        tags_kept=[
            f"{each.name}@{tag}" for each in sets for tag in sorted(each.table().tags.list())
        ],
    )


def _remove_abandoned_attempts(store: FeatureStore) -> None:
    """A job removes its own counts of attempts, unless it is killed."""
    folder, last_written = f"{store.uri}/{SIDE_FOLDER}/attempts", dict[str, datetime]()
    for file in list_files(folder):
        job = PurePosixPath(file.path).parent.name
        last_written[job] = max(file.mtime, last_written.get(job, file.mtime))
    for job, written in last_written.items():
        if datetime.now(UTC) - written > _ABANDONED_AFTER:
            remove_folder(f"{folder}/{job}")


def _clean(features: FeatureSet, age: timedelta) -> int:
    # While a tag holds the old files, a rewritten one would only add to them.
    if not features.table().tags.list():
        with suppress(CommitConflictError):
            rewrite_thinned(features.table(), deleted_share=0.1)
        features.inventory.save(features.table())
    tables = [features.table(), open_table(features.outcomes.uri)]
    freed = sum(drop_old_versions(table, age) for table in tables if table is not None)
    return freed + features.derived.remove_outdated(age)


def rewrite_thinned(table: lance.LanceDataset, *, deleted_share: float) -> None:
    """Rewrite the fragments that have lost more than this share of their rows, and no others."""
    fragments = [fragment.metadata for fragment in table.get_fragments()]
    spared = [f.id for f in fragments if f.num_deletions <= deleted_share * f.physical_rows]
    if len(spared) < len(fragments):
        table.optimize.compact_files(
            materialize_deletions_threshold=deleted_share, excluded_fragment_ids=spared
        )


def drop_old_versions(table: lance.LanceDataset, age: timedelta) -> int:
    """Lance spares files that no version has ever held for a week, as a job may yet commit them."""
    return int(table.cleanup_old_versions(age, error_if_tagged_old_versions=False).bytes_removed)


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
