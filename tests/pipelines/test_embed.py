import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import openslide
import pytest
import timm
import torch
from safetensors.torch import save_file

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.pipelines.embedding import job, planner
from eigenslide.pipelines.encoders import write_random_encoder
from eigenslide.pipelines.slides import write_synthetic_slide
from eigenslide.store import FeatureStore

pytestmark = pytest.mark.usefixtures("ray_session")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for seed, name in enumerate(["a.svs", "b.SVS"]):
        write_synthetic_slide(folder / name, seed=seed, planted=False)
    return folder


@pytest.fixture
def slides(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "slides")


@pytest.fixture
def embed(tmp_path, tiny_encoder):
    def call(source, **settings):
        defaults = {"features": "set", "encoder": tiny_encoder, "workspace": tmp_path}
        return eigenslide.embed(source, **defaults | settings)

    return call


@pytest.fixture
def store(tmp_path):
    return FeatureStore(tmp_path / "store")


def test_each_slide_is_stored_settled_or_retried(embed, slides, store):
    cv2.imwrite(str(slides / "blank.png"), np.full((1500, 1500, 3), 240, np.uint8))
    (slides / "broken.svs").write_bytes(b"II*\0 not a slide")
    first = embed(slides, slide_mpp=0.5)
    assert (first.slides_done, first.no_tissue) == (2, ["blank"])
    assert [failure.slide_id for failure in first.failures] == ["broken"]
    assert first.tiles == store.open("set").table().count_rows() > 0
    assert set(first.timing.steps_s) == {"planning", "reading", "encoding", "writing"}
    assert {mask.name for mask in Path(first.masks).iterdir()} == {"a.jpg", "b.jpg", "blank.jpg"}

    untouched = store.open("set").bag("a").features
    os.utime(slides / "a.svs", (0, 0))
    old = store.open("set").bag("b").features
    write_synthetic_slide(slides / "b.SVS", seed=7, planted=True)
    write_synthetic_slide(slides / "broken.svs", seed=8, planted=True)
    second = embed(slides, slide_mpp=0.25)
    assert (second.slides_done, second.slides_skipped, second.failures) == (2, 1, [])
    assert second.no_tissue == ["blank"]
    assert [r.mpp == 0.25 for r in store.open("set").slides()] == [False, False, True, False]
    features = store.open("set")
    assert np.array_equal(features.bag("a").features, untouched)
    assert not np.array_equal(features.bag("b").features, old)
    assert features.table().count_rows() == sum(record.tiles for record in features.slides())

    with pytest.raises(InputError, match="tile_px is 224, not 256"):
        embed(slides, tile_px=256)


@pytest.mark.slow
def test_a_manifest_joins_slides_but_moves_none_to_another_patient(embed, slides, store):
    manifest = slides / "manifest.csv"
    manifest.write_text("path,patient_id\na.svs,007\nb.SVS,007\n")
    embed(manifest)
    assert store.open("set").bag("007").slide_ids == ("a", "b")
    assert embed(slides).slides_skipped == 2
    assert store.open("set").patients() == ["007"]
    manifest.write_text("path,patient_id\na.svs,007\nb.SVS,7\ngone.svs,8\n")
    with pytest.raises(InputError, match=r"'b' would move from patient '007' to '7'.*reassign"):
        embed(manifest)
    assert [record.patient_id for record in store.open("set").slides()] == ["007", "007"]
    eigenslide.store_reassign(slide="b", patient="7", store=store.uri)
    assert embed(manifest).slides_skipped == 2
    assert store.open("set").bag("7").slide_ids == ("b",)
    assert [record.state for record in store.open("set").slides()] == ["done", "done", "failed"]

    (slides / "a.geojson").write_text("[]")
    manifest.write_text("path,regions\na.svs,a.geojson\n")
    with pytest.raises(InputError, match="annotated_regions is False, not True"):
        embed(manifest)


@pytest.mark.slow
def test_cutting_slides_and_sharing_a_pass_change_no_vector(
    embed, slides, store, tiny_encoder, tmp_path, monkeypatch
):
    embed(slides)
    other = write_random_encoder(tmp_path / "other", seed=1)
    monkeypatch.setattr(planner, "BATCH_TILES_PER_CPU", 4)
    report = embed(slides, features="both", encoder=[tiny_encoder, other])
    assert report.features == ["both-tiny", "both-other"]
    whole, cut = store.open("set").bag("a"), store.open("both-tiny").bag("a")
    assert len(store.open("both-tiny").table().get_fragments()) > 4
    assert np.array_equal(whole.coords, cut.coords)
    assert np.allclose(whole.features, cut.features, rtol=0.02, atol=0.01)
    assert not np.allclose(whole.features, store.open("both-other").bag("a").features, atol=0.01)
    with pytest.raises(InputError, match="weights_sha256"):
        embed(slides, encoder=other)


def test_folders_of_tiles_become_bags_by_barcode(embed, store, tmp_path):
    folder = tmp_path / "tiles"
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(60):
        name = f"blk-{number:03}-TCGA-AA-{number % 12:04}-01Z-00-DX1.png"
        cv2.imwrite(str(folder / name), random.integers(256, size=(224, 224, 3), dtype=np.uint8))
    (folder / "blk-cut-TCGA-AA-0000-01Z-00-DX1.png").write_bytes(b"\x89PNG")
    report = embed(folder)
    assert (report.slides_done, report.tiles, report.tiles_lost) == (12, 60, 1)
    assert len(store.open("set").bag("TCGA-AA-0000")) == 5


@pytest.mark.slow
def test_a_slide_that_kills_its_worker_fails_alone(embed, slides, store, monkeypatch):
    shutil.copy(slides / "a.svs", slides / "c.svs")

    class Fragile(job.Worker):
        def _embed(self, chunks, result, clock):
            if any(chunk.record.slide_id == "b" for chunk in chunks):
                os._exit(1)
            super()._embed(chunks, result, clock)

    monkeypatch.setattr(job, "Worker", Fragile)
    report = embed(slides)
    assert [(f.slide_id, "crashed" in f.reason) for f in report.failures] == [("b", True)]
    assert store.open("set").patients() == ["a", "c"]


@pytest.mark.slow
def test_stored_vectors_are_those_of_plain_timm(embed, store, real_data, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=0).eval()
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    path = real_data / "slides" / "CMU-1-Small-Region.svs"
    size = model.pretrained_cfg["input_size"][-1]
    embed(path, encoder="test_resnet", weights=tmp_path / "weights.safetensors", tile_px=size)
    bag = store.open("set").bag(path.stem)
    with openslide.OpenSlide(path) as slide:
        tiles = [
            slide.read_region(xy, 0, (size, size)).convert("RGB") for xy in bag.coords.tolist()
        ]
    pixels = (np.stack(tiles) / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.no_grad():
        plain = model(torch.from_numpy(pixels).float().permute(0, 3, 1, 2))
    assert len(bag) > 20
    assert np.allclose(bag.features, plain, rtol=0.03, atol=0.02 * float(plain.abs().max()))


def test_the_error_without_an_encoder_recommends_some(slides, tmp_path):
    with pytest.raises(InputError, match=r"--encoder is required.*resnet50-trunc"):
        eigenslide.embed(slides, features="set", workspace=tmp_path)


def test_a_gpu_that_is_absent_is_refused(embed, slides):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    with pytest.raises(InputError, match="sees no GPU"):
        embed(slides, device="cuda")


@pytest.mark.slow
def test_a_rerun_clears_the_failures_of_downloads_and_links(embed, slides, store, tmp_path):
    (slides / "b.SVS").rename(slides / "b.svs.partial")
    (slides / "more").symlink_to(tmp_path / "disk")
    assert [failure.slide_id for failure in embed(slides).failures] == ["b", "more"]
    assert [record.state for record in store.open("set").slides()] == ["done", "failed", "failed"]
    (slides / "b.svs.partial").rename(slides / "b.svs")
    (tmp_path / "disk").mkdir()
    shutil.copy(slides / "a.svs", tmp_path / "disk" / "c.svs")
    assert embed(slides).failures == []
    assert {r.slide_id: r.state for r in store.open("set").slides()} == dict.fromkeys("abc", "done")
