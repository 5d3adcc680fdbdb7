"""Have the installed eigenslide write a small synthetic workspace, and record what it gives.

Run it once for each release that changes a stored format, and commit the two files:

    python tests/released/write_release.py NAME

It writes NAME.tar.xz and NAME.json beside itself. They must never be written again.
"""

import csv
import hashlib
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import cv2
import numpy as np

import eigenslide
from eigenslide.pipelines.encoders import write_random_encoder
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.pipelines.slides.synthetic import write_synthetic_slide

# Stores and registries record absolute paths, so these must say nothing of the machine.
ROOT = Path("/tmp/eigenslide-release")
PATIENTS = [f"p{number:02}" for number in range(24)]
SMALL = {"hidden": 8, "epochs": 4, "learning_rate": 0.01}
ATTENTION = SMALL | {"gate": 4}
EIGENVECTORS = ATTENTION | {"eigenvectors": 3, "smoothing": 0.01}
FINETUNE = {
    "features": "finetuned",
    "encoder": "encoder",
    "input_px": 32,
    "folds": 2,
    "epochs": 2,
    "batch_size": 8,
    "learning_rate": 0.003,
    "precision": "fp32",
}
MODELS = {
    "mean": ("vectors", "mean", {"C": 10}, {"side_column": "side", "split_column": "split"}),
    "max": ("vectors", "max", {"C": 10}, {"prior_column": "site"}),
    "three-classes": ("vectors", "mean", {"C": 10}, {"target": "grade"}),
    "cimil": ("vectors", "cimil", EIGENVECTORS, {}),
    "anchored": ("vectors", "anchored", EIGENVECTORS, {}),
    "abmil": ("vectors", "abmil", ATTENTION, {}),
    "clam": ("vectors", "clam", ATTENTION, {}),
    "varmil": ("vectors", "varmil", ATTENTION, {}),
    "dsmil": ("vectors", "dsmil", SMALL | {"query": 4}, {}),
    "transmil": ("vectors", "transmil", SMALL | {"hidden": 16}, {}),
    "chowder": ("vectors", "chowder", SMALL | {"extreme_tiles": 2}, {}),
    "constant": ("scores", "constant", {}, {"side_column": "side", "threshold": 0.5}),
    "counting": ("scores", "counting", {}, {}),
    "averaging": ("scores", "averaging", {}, {}),
    "mag": ("scores", "mag", {"kernel": "rbf", "C": 1, "positive_weight": "balanced"}, {}),
    "probed": ("vectors-probabilities", "averaging", {}, {}),
    "idh1": ("pixels", "idh1", SMALL | {"epochs": 1, "patch_px": 32, "pooling": "max"}, {}),
    "finetuned": ("finetuned", "mean", {"C": 10}, {}),
    "slides": ("slides", "mean", {"C": 10}, {}),
}


def write_csv(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_inputs():
    rng, vectors, scores, labels = np.random.default_rng(0), [], [], []
    Path("slides").mkdir()
    for number, patient in enumerate(PATIENTS):
        positive = number % 2
        side = "right" if rng.random() < 0.3 + 0.5 * positive else "left"
        split = "test" if number >= 18 else "train"
        labels.append(
            [patient, ("MSS", "MSI")[positive], "abc"[number % 3], side, "xyz"[number // 8], split]
        )
        slides = ("a", "b") if number % 4 < 2 else ("a",)
        for tile in range(12):
            ids = [patient, f"{patient}-{slides[tile % len(slides)]}", 224 * tile, 448]
            vector = rng.normal(size=8) + 0.6 * positive * np.eye(8)[0] + np.eye(8)[1 + number % 3]
            vectors.append([*ids, *vector.round(3)])
            scores.append([*ids, round(rng.beta(2 + positive, 3 - positive), 3)])
        Path("tiles", patient).mkdir(parents=True)
        for tile in range(4):
            pixels = rng.normal((150 + 20 * positive, 100, 150), 25, (32, 32, 3)).clip(0, 255)
            cv2.imwrite(f"tiles/{patient}/{tile}.png", pixels.astype(np.uint8))
        if number < 12:
            write_synthetic_slide(f"slides/{patient}.svs", seed=number, planted=bool(positive))
    write_synthetic_slide("new-slide.svs", seed=99, planted=True)
    Path("slides/p12.svs").write_bytes(b"no slide")
    ids = ["patient_id", "slide_id", "x", "y"]
    write_csv("vectors.csv", [*ids, *(f"f{n}" for n in range(8))], vectors)
    write_csv("scores.csv", [*ids, "probability"], scores)
    write_csv("labels.csv", ["patient_id", "msi", "grade", "side", "site", "split"], labels)
    write_random_encoder("encoder")


def write_workspace():
    where = {"workspace": "workspace"}
    cohort = {"labels": "labels.csv", "target": "msi", **where}
    exact = {"precision": "fp32", **where}
    eigenslide.import_features("vectors.csv", features="vectors", **where)
    eigenslide.import_features("scores.csv", features="scores", **where)
    eigenslide.store_tag("whole", features="scores", **where)
    eigenslide.store_delete(slide="p00-b", features="scores", **where)
    eigenslide.embed("slides", features="slides", encoder="encoder", **exact)
    eigenslide.embed("tiles", features="pixels", encoder="pixels", tile_px=32, **exact)
    eigenslide.probe(features="vectors", folds=2, **cohort)
    encoder = eigenslide.finetune("tiles", **FINETUNE, **cohort).encoder
    for name, (features, aggregator, values, more) in MODELS.items():
        options = {"features": features, "aggregator": aggregator, "set": values, **cohort, **more}
        eigenslide.tune(model=name, folds=2, bootstraps=50, report=False, **options)
    options = {"features": "vectors", "aggregator": "max", "split_column": "split", **cohort}
    eigenslide.tune(model="mean", folds=2, bootstraps=50, report=False, **options)
    eigenslide.models_export("models:/slides@champion", "exported", with_encoder=True, **where)
    return str(Path(encoder).relative_to(ROOT))


def probabilities(model, *source, **options):
    report = eigenslide.predict(model, *source, workspace="workspace", **options)
    return {p.patient_id: [p.prediction, p.probability] for p in report.predictions}


def contents(features):
    bags = {patient: features.bag(patient) for patient in features.patients()}
    arrays = b"".join(bag.features.tobytes() + bag.coords.tobytes() for bag in bags.values())
    return {
        "recipe": features.recipe.fingerprint(),
        "slides": {r.slide_id: f"{r.patient_id} {r.state} {r.tiles}" for r in features.slides()},
        "sha256": hashlib.sha256(arrays).hexdigest(),
    }


def record(encoder):
    store = eigenslide.FeatureStore("workspace/store")
    versions = eigenslide.models_list(workspace="workspace").versions
    return {
        "sets": {name: contents(store.open(name)) for name in store.names()}
        | {"scores@whole": contents(store.open("scores", "whole"))},
        "models": {
            f"{each.model}/{each.version}": {
                "aliases": each.aliases,
                "features": each.lineage["features"],
                "cv_auroc": each.cv["auroc"].value,
                "scores": probabilities(
                    f"models:/{each.model}/{each.version}",
                    features=each.lineage["features"],
                    clinical="labels.csv",
                ),
            }
            for each in versions
        },
        "new_slide": probabilities("exported", "new-slide.svs", precision="fp32"),
        "raw_tiles": probabilities("models:/finetuned/1", "tiles", precision="fp32"),
        "finetune": FINETUNE,
        "finetuned_encoder": encoder,
    }


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(name):
    out = Path(__file__).resolve().parent / name
    ROOT.mkdir()
    os.chdir(ROOT)
    write_inputs()
    with connected():
        expected = record(write_workspace())
    Path(f"{out}.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
    kept = ("workspace", "exported", "encoder", "tiles", "new-slide.svs", "labels.csv")
    with tarfile.open(f"{out}.tar.xz", "x:xz") as archive:
        for path in kept:
            archive.add(path, filter=anonymous)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(sys.argv[1])
