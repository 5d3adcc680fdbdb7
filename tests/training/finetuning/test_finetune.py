import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from labelled_tiles import SIDE_PX, barcode
from tuning_cohorts import search_here, spec_for

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.pipelines.encoders import load_encoder, resolve_encoder
from eigenslide.pipelines.slides import read_tile_files
from eigenslide.store import FeatureStore

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]


@pytest.fixture(scope="module")
def cohort(labelled_tiles, tmp_path_factory):
    return {
        "workspace": tmp_path_factory.mktemp("workspace"),
        "labels": labelled_tiles / "patients.csv",
        "target": "msi",
        "split_column": "split",
    }


@pytest.fixture(scope="module")
def finetune(labelled_tiles, cohort, tiny_encoder):
    options = {"features": "own", "encoder": tiny_encoder, "input_px": SIDE_PX, "folds": 2}
    options |= {"epochs": 12, "batch_size": 8, "learning_rate": 3e-3, "pooling": "none"}
    return lambda **more: eigenslide.finetune(labelled_tiles, **cohort | options | more)


def train_workers():
    children = psutil.Process().children(recursive=True)
    titled = ((child, child.as_dict(["cmdline"])["cmdline"] or [""]) for child in children)
    return [child for child, title in titled if "RayTrainWorker" in title[0]]


@pytest.fixture(scope="module")
def killed(finetune, cohort):
    """A run on two workers, of which one is killed, and the addresses that they listened on."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(finetune, workers=2)
        while not any(cohort["workspace"].rglob("fold-0.pt")):
            assert not running.done(), running.result()
            time.sleep(0.02)
        workers = train_workers()
        for worker in workers:
            worker.suspend()
        sockets = [each for worker in workers for each in worker.net_connections()]
        assert len(workers) == 2
        workers[0].kill()
        workers[1].resume()
        return running.result(), {each.laddr.ip for each in sockets if each.status == "LISTEN"}


@pytest.fixture(scope="module")
def report(killed):
    return killed[0]


def test_two_workers_listen_on_loopback_and_survive_a_kill(killed):
    report, addresses = killed
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert (report.slides_done, report.tiles) == (16, 96)
    for fold in report.folds:
        assert (fold.training_patients, fold.validation_patients) == (4, 2)
        assert len(fold.accuracies) == 12
        assert max(fold.accuracies) > 0.9


def test_a_rerun_repeats_nothing_and_other_settings_are_refused(report, finetune):
    again = finetune()
    assert (again.encoder, again.slides_skipped) == (report.encoder, 16)
    with pytest.raises(InputError, match="another name as --features"):
        finetune(epochs=2)
    with pytest.raises(InputError, match="fine-tuned already"):
        finetune(encoder=report.encoder, features="twice")
    with pytest.raises(InputError, match="7 folds need"):
        finetune(folds=7)


def test_each_member_sees_only_its_own_networks_features(report, cohort):
    model, summary, _ = search_here(cohort, features="own")
    assert summary.test.auroc == 1
    tiles = FeatureStore(cohort["workspace"] / "store").open("own").bag(barcode(13)).features
    changed = tiles.copy()
    changed[:, model.recipe.block(1)] = 0
    before, after = model.fold_scores(tiles), model.fold_scores(changed)
    assert np.array_equal(before[0], after[0])
    assert not np.allclose(before[1], after[1])
    spec = spec_for(cohort, features="own")
    assert {spec.inputs["own"].bag(patient, 1).block for patient in range(12)} == {1}


def test_the_weights_remember_under_any_name(report, cohort, labelled_tiles, tmp_path):
    store = FeatureStore(cohort["workspace"] / "store")
    moved = shutil.copy(f"{report.encoder}/model.safetensors", tmp_path / "plain.safetensors")
    named = resolve_encoder("resnet10t", weights=str(moved))
    assert named.encoding.identity() == store.open("own").recipe.encoding.identity()
    assert len(named.encoding.folds.patients) == 12

    spec = resolve_encoder(str(moved), pooling="probabilities")
    files = sorted(map(str, (labelled_tiles / "p13").iterdir()))
    (batch,) = read_tile_files(files, None, sizes=[SIDE_PX])
    encoder = load_encoder(spec, device="cpu", precision="fp32", threads=1)
    stored = store.open("own-probabilities").bag(barcode(13)).features
    assert encoder.backend == "openvino fp32"
    np.testing.assert_allclose(encoder.encode(batch.pixels[SIDE_PX]), stored, atol=0.01)


def test_a_model_predicts_on_raw_tiles_as_on_the_store(report, cohort, labelled_tiles, tmp_path):
    model, _, _ = search_here(cohort, features="own-probabilities", aggregator="averaging")
    model.save(tmp_path / "model")
    where = {"workspace": cohort["workspace"]}
    (raw,) = eigenslide.predict(tmp_path / "model", labelled_tiles / "p13", **where).predictions
    stored = eigenslide.predict(tmp_path / "model", features="own-probabilities", **where)
    assert raw.prediction == "MSI"
    assert raw.probability == pytest.approx(stored.predictions[13].probability, abs=0.01)
