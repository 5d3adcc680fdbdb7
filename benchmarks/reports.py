"""The time and size of both reports for a large synthetic cohort.

python benchmarks/reports.py [--patients 5000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from synthetic_cohort import write_cohort

import eigenslide
from eigenslide.core.locations import write_file
from eigenslide.store import FeatureStore, Recipe, SlideRecord
from eigenslide.store.sidecars import mask_uri


def show(title: str, seconds: float, file: str | None) -> None:
    print(f"{title}: {seconds:.1f} s, {Path(str(file)).stat().st_size / 1e6:.1f} MB")


def search_report(root: Path, patients: int) -> None:
    """The default 15 configurations, on small networks. A rerun fits nothing."""
    cohort = write_cohort(root, patients=patients, tiles=20, width=256)
    search = {"set": {"epochs": 1, "hidden": 16, "gate": 8}, "side_column": "side", **cohort}
    seconds = []
    for report in (False, False, True):
        began = time.perf_counter()
        result = eigenslide.tune(**search, report=report)
        seconds.append(time.perf_counter() - began)
    show("search report", seconds[2] - seconds[1], result.report)


def cohort_report(root: Path, slides: int) -> None:
    """Every mask is full-sized blotches, which compress worse than tissue on glass."""
    random = np.random.default_rng(0)
    blotches = cv2.resize(random.integers(256, size=(96, 128, 3), dtype=np.uint8), (1024, 768))
    mask = cv2.imencode(".jpg", blotches)[1].tobytes()
    features = FeatureStore(root / "store").create("set", Recipe(width=8, imported={}))
    records = [SlideRecord(slide_id=f"s{n}", patient_id=f"p{n}", mpp=0.25) for n in range(slides)]
    features.add((r, random.random((20, 8)), np.zeros((20, 2), int)) for r in records)
    for record in records:
        write_file(mask_uri(features.side_uri, record.slide_id), mask)
    began = time.perf_counter()
    result = eigenslide.store_report(features="set", workspace=root)
    show("cohort report", time.perf_counter() - began, result.report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=5000)
    count = parser.parse_args().patients
    for benchmark in (cohort_report, search_report):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch), count)
