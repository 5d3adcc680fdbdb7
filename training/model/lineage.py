"""What a model remembers of the data and the code that it came from."""

import hashlib
import json
from collections.abc import Iterable
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import numpy as np

from eigenslide.core.arrays import mean_tile
from eigenslide.core.identifiers import loose_id
from eigenslide.training.data.bags import read_thinned
from eigenslide.training.data.dataset import Sample
from eigenslide.training.model.out_of_distribution import FEWEST_SLIDES, MOST_SLIDES, Reference
from eigenslide.training.model.trained import Lineage, fingerprint
from eigenslide.training.tuning.fits import Job

_PACKAGES = ("core", "store", "pipelines", "training")


def lineage_of(seen: Sample, job: Job) -> Lineage:
    cohort, features = seen.cohort, job.features
    ids = cohort.patient_ids
    patients = {fingerprint(loose_id(patient)) for patient in ids}
    slides = {fingerprint(content) for patient in ids for content in seen.contents(patient)}
    if learned := features.recipe.folds:
        patients, slides = patients.union(learned.patients), slides.union(learned.slides)
    return Lineage(
        features=features.name,
        store_tag=features.pin_name,
        patients=tuple(sorted(patients)),
        slides=tuple(sorted(slides)),
        labels_sha256=_hash_by_patient(ids, (cohort.classes[label] for label in cohort.labels)),
        folds_sha256=_hash_by_patient(ids, job.folds.tolist()),
        code_version=code_version(),
    )


def code_version() -> str:
    """The release, and a hash of its source that tells an edited copy from the original."""
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for file in sorted(Path(str(files(f"eigenslide.{package}"))).rglob("*.py")):
            digest.update(file.read_bytes())
    return f"{version('eigenslide')}+{digest.hexdigest()[:12]}"


def reference_of(seen: Sample, job: Job) -> Reference | None:
    """None for tile probabilities, which say nothing of a slide's look, and for too few slides."""
    recipe = job.features.recipe
    # A fine-tuned network's vectors of the patients that it trained on are not like new ones.
    fair = seen.take(job.folds == 0) if recipe.folds else seen
    slides = [record for patient in fair.cohort.patient_ids for record in fair.slides[patient]]
    if recipe.holds == "probabilities" or len(slides) < FEWEST_SLIDES:
        return None
    chosen = np.random.default_rng(job.seed).permutation(len(slides))[:MOST_SLIDES]
    samples = read_thinned(job.features, [slides[index] for index in chosen])
    return Reference.fit(np.stack([mean_tile(sample) for sample in samples]))


def _hash_by_patient(ids: Iterable[str], values: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(sorted(zip(ids, values, strict=True))).encode()).hexdigest()
