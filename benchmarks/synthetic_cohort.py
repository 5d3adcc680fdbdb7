"""A synthetic cohort for the search benchmarks, written straight into a feature store."""

from pathlib import Path

import numpy as np

from eigenslide.core.tables import write_csv
from eigenslide.store import FeatureStore, Recipe, SlideRecord

TISSUE_KINDS = 32
SLIDES_PER_COMMIT = 50


def write_cohort(root: Path, *, patients: int, tiles: int, width: int) -> dict[str, object]:
    """Write bags and their table, and return the options that `tune` needs to find them.

    Tiles vary along shared directions, and a fifth of a carrier's tiles lie out along one more.
    A quarter of the patients are positive, and carrying agrees with the label nine times in ten.
    """
    rng = np.random.default_rng(0)
    kinds = rng.standard_normal((TISSUE_KINDS + 1, width), np.float32)
    spreads = 0.9 ** np.arange(TISSUE_KINDS + 1, dtype=np.float32)
    labels = (np.arange(patients) % 4 == 0).astype(int)
    carriers = labels ^ (rng.random(patients) < 0.1)
    sides = np.where(rng.random(patients) < np.where(labels, 0.15, 0.6), "left", "right")
    ids = [f"p{index:06}" for index in range(patients)]

    def slide(index: int) -> tuple[SlideRecord, np.ndarray, np.ndarray]:
        amounts = rng.standard_normal((tiles, len(kinds)), np.float32) * spreads
        amounts[: tiles // 5, -1] += 3 * carriers[index]
        vectors = amounts @ kinds + rng.standard_normal((tiles, width), np.float32)
        record = SlideRecord(slide_id=ids[index], patient_id=ids[index])
        return record, vectors, np.zeros((tiles, 2), np.int32)

    recipe = Recipe(width=width, imported={"from": "synthetic"})
    features = FeatureStore(root / "store").create("bags", recipe)
    for start in range(0, patients, SLIDES_PER_COMMIT):
        features.add(map(slide, range(start, min(start + SLIDES_PER_COMMIT, patients))))
    features.refresh_indices()
    table = root / "patients.csv"
    write_csv(
        str(table), ["patient_id", "y", "side"], zip(ids, labels.tolist(), sides, strict=True)
    )
    return {"workspace": root, "features": "bags", "labels": table, "target": "y", "model": "m"}
