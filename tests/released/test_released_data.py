"""What a release stored opens whole, and gives the same scores, in every later one.

`write_release.py` wrote each archive from synthetic data. These tests use documented names alone,
so that no change to the code is a reason to edit them.
"""

import hashlib
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import eigenslide

HERE = Path(__file__).parent
RELEASES = {file.stem: json.loads(file.read_text()) for file in sorted(HERE.glob("*.json"))}
# Processors round differently, and an encoder has many more steps to round in than an aggregator.
FROM_VECTORS, FROM_PIXELS = 1e-4, 5e-3


def each(section):
    return [(release, name) for release, stored in RELEASES.items() for name in stored[section]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {release: tmp_path_factory.mktemp("release") for release in RELEASES}
    for release, folder in folders.items():
        with tarfile.open(HERE / f"{release}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folders


@pytest.fixture
def stored(release, folders, monkeypatch):
    """What the release recorded, with its files in the working folder."""
    monkeypatch.chdir(folders[release])
    return RELEASES[release]


def assert_scores(report, expected, tolerance):
    assert {p.patient_id: [p.prediction, p.probability] for p in report.predictions} == {
        patient: [call, pytest.approx(probability, abs=tolerance)]
        for patient, (call, probability) in expected.items()
    }


def test_the_first_release_is_among_them():
    assert len(RELEASES["0.1.0"]["models"]) == 20


@pytest.mark.parametrize(("release", "name"), each("sets"))
def test_a_feature_set_keeps_its_identity_slides_and_vectors(stored, name):
    features = eigenslide.FeatureStore("workspace/store").open(*name.split("@"))
    bags = [features.bag(patient) for patient in features.patients()]
    arrays = b"".join(bag.features.tobytes() + bag.coords.tobytes() for bag in bags)
    assert stored["sets"][name] == {
        "recipe": features.recipe.fingerprint(),
        "slides": {r.slide_id: f"{r.patient_id} {r.state} {r.tiles}" for r in features.slides()},
        "sha256": hashlib.sha256(arrays).hexdigest(),
    }


@pytest.mark.parametrize("release", RELEASES)
def test_the_store_is_sound_and_the_registry_whole(stored):
    assert not eigenslide.store_verify(workspace="workspace").failures
    versions = eigenslide.models_list(workspace="workspace").versions
    assert {f"{v.model}/{v.version}": [v.aliases, v.cv["auroc"].value] for v in versions} == {
        name: [model["aliases"], model["cv_auroc"]] for name, model in stored["models"].items()
    }


@pytest.mark.parametrize(("release", "name"), each("models"))
def test_a_registered_model_gives_the_same_scores(stored, name):
    model = stored["models"][name]
    report = eigenslide.predict(
        f"models:/{name}", features=model["features"], clinical="labels.csv", workspace="workspace"
    )
    assert_scores(report, model["scores"], FROM_VECTORS)


@pytest.mark.parametrize("release", RELEASES)
def test_the_scores_on_record_can_be_compared(stored):
    compared = eigenslide.compare("models:/mean/1", "models:/mean/2", workspace="workspace")
    assert (compared.patients, compared.scored_on) == (6, "held-out patients")
    compared = eigenslide.compare("models:/cimil/1", "models:/abmil/1", workspace="workspace")
    assert (compared.patients, compared.scored_on) == (24, "out-of-fold scores")


@pytest.mark.parametrize("release", RELEASES)
def test_mlflow_loads_an_exported_model(stored):
    import mlflow.pyfunc

    vectors = eigenslide.FeatureStore("workspace/store").open("slides").bag("p03").features
    tiles = pd.DataFrame({"patient_id": "p03", "vector": list(vectors.astype(np.float64))})
    (probability,) = mlflow.pyfunc.load_model("exported").predict(tiles)["probability"]
    expected = stored["models"]["slides/1"]["scores"]["p03"][1]
    assert probability == pytest.approx(expected, abs=FROM_VECTORS)


@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize("release", RELEASES)
def test_models_still_read_slides_and_tiles(stored):
    report = eigenslide.predict("exported", "new-slide.svs", precision="fp32", workspace="empty")
    assert_scores(report, stored["new_slide"], FROM_PIXELS)
    report = eigenslide.predict(
        "models:/finetuned/1", "tiles", precision="fp32", workspace="workspace"
    )
    assert_scores(report, stored["raw_tiles"], FROM_PIXELS)


@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize("release", RELEASES)
def test_the_same_finetune_finds_its_encoder_and_its_sets(stored):
    report = eigenslide.finetune(
        "tiles", labels="labels.csv", target="msi", workspace="workspace", **stored["finetune"]
    )
    assert Path(report.encoder) == Path(stored["finetuned_encoder"]).resolve()
    assert (report.slides_done, report.slides_skipped) == (0, 24)
