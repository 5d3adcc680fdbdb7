"""What a model remembers of the data and the code that it came from."""

import hashlib
import json
from collections.abc import Iterable
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from eigenslide.core.arrays import Array
from eigenslide.core.identifiers import fingerprint, loose_id
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.data.dataset import Dataset
from eigenslide.training.model.trained import Lineage

_PACKAGES = ("core", "store", "pipelines", "training")


def lineage_of(train: Dataset, folds: Array, features: FeatureSet) -> Lineage:
    ids, (first, *others) = train.patient_ids, train.task.labels(train.targets).values()
    patients = {fingerprint(loose_id(patient)) for patient in ids}
    slides = {fingerprint(content) for patient in ids for content in train.contents(patient)}
    if learned := features.recipe.folds:
        patients, slides = patients.union(learned.patients), slides.union(learned.slides)
    return Lineage(
        features=features.name,
        store_tag=features.pin_name,
        patients=tuple(sorted(patients)),
        slides=tuple(sorted(slides)),
        labels_sha256=_hash_by_patient(ids, zip(first, *others, strict=True) if others else first),
        folds_sha256=_hash_by_patient(ids, folds.tolist()),
        code_version=code_version(),
    )


def code_version() -> str:
    """The release, and a hash of its source that tells an edited copy from the original."""
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for file in sorted(Path(str(files(f"eigenslide.{package}"))).rglob("*.py")):
            digest.update(file.read_bytes())
    return f"{version('eigenslide')}+{digest.hexdigest()[:12]}"


def _hash_by_patient(ids: Iterable[str], values: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(sorted(zip(ids, values, strict=True))).encode()).hexdigest()
