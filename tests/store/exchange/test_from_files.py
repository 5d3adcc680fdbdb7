import shutil

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.store import FeatureStore, Recipe, SlideRecord, ingest
from eigenslide.store.exchange import layouts
from eigenslide.store.recipe import Encoding, Tiling

LAYOUTS = ["clam", "trident", "stamp"]
GRID = np.array([[512, 256], [0, 0], [256, 0], [512, 0], [256_000, 1024]])


def vectors(seed=0, tiles=5, width=8):
    return np.random.default_rng(seed).normal(size=(tiles, width)).astype(np.float16)


def write(path, layout, values, coords=GRID, encoder="uni", tile=256):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        if layout == "stamp":
            file["feats"], file["coords"] = values, coords.astype(np.float32)
            file.attrs.update(extractor=encoder, unit="um", tile_size_um=tile, tile_size_px=224)
            return
        file["features"], file["coords"] = values.astype(np.float32), coords
        if layout == "trident":
            file["features"].attrs["encoder"] = encoder
            file["coords"].attrs.update(patch_size=tile, patch_size_level0=2 * tile)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def export(tmp_path):
    def call(layout, out=tmp_path / "out", **settings):
        store = tmp_path / "store"
        return eigenslide.export_features(
            out, features="set", layout=layout, store=store, **settings
        )

    return call


def assert_same(ours, theirs):
    assert ours.recipe == theirs.recipe
    facts = [
        [record.model_dump(exclude={"source", "stamp"}) for record in features.slides()]
        for features in (ours, theirs)
    ]
    assert facts[0] == facts[1]
    for patient in ours.patients():
        assert np.array_equal(ours.bag(patient).features, theirs.bag(patient).features)
        assert np.array_equal(ours.bag(patient).coords, theirs.bag(patient).coords)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bad_files_fail_alone_and_reruns_take_only_changes(bring, source, layout, monkeypatch):
    monkeypatch.setattr(ingest, "FRAGMENT_ROWS", 10)
    monkeypatch.setattr(ingest, "COMMIT_EVERY_S", 0)
    barcode = "TCGA-AA-0001-01Z-00-DX1"
    for seed, name in enumerate([barcode, "a.1", "copy"]):
        write(source / f"{name}.h5", layout, vectors(seed % 2))
    write(source / "blank.h5", layout, np.empty(0), np.empty(0))
    write(source / "nan.h5", layout, vectors() * np.nan)
    write(source / "short.h5", layout, vectors(tiles=4))
    (source / "cut.h5").write_bytes((source / "a.1.h5").read_bytes()[:900])
    (source / "._a.1.h5").write_bytes(b"resource fork")
    report, features = bring(source, slide_mpp=0.5)
    assert [failure.slide_id for failure in report.failures] == ["cut", "nan", "short"]
    assert (report.slides_done, report.no_tissue) == (3, ["blank"])
    bag = features.bag("TCGA-AA-0001")
    assert np.array_equal(bag.features, vectors())
    assert np.array_equal(bag.coords, GRID * (2 if layout == "stamp" else 1))
    digests = {record.slide_id: record.digest for record in features.slides()}
    assert digests[barcode] == digests["copy"] != digests["a.1"]

    for name in ("nan", "a.1"):
        write(source / f"{name}.h5", layout, vectors(7, tiles=3), GRID[:3])
    report, features = bring(source, slide_mpp=0.5)
    assert (report.slides_done, report.slides_skipped, len(report.failures)) == (2, 3, 2)
    assert np.array_equal(features.bag("a.1").features, vectors(7, tiles=3))


@pytest.mark.parametrize("layout", ["trident", "stamp"])
@pytest.mark.parametrize(
    "change", [{"encoder": "other"}, {"tile": 512}, {"values": vectors(0, 5, 9)}]
)
def test_a_mixture_is_refused_before_any_work(bring, source, tmp_path, layout, change):
    write(source / "a.h5", layout, vectors())
    write(source / "b.h5", layout, **{"values": vectors()} | change)
    with pytest.raises(InputError, match=r"b\.h5' was not made as"):
        bring(source)
    assert not (tmp_path / "store" / "set.lance").exists()


def test_patients_are_corrected_without_reading_again_and_then_stay(
    bring, source, tmp_path, caplog
):
    for seed, name in enumerate(["P1_a", "P1_b", "P2_a"]):
        write(source / f"{name}.h5", "clam", vectors(seed))
    assert len(bring(source)[1].patients()) == 3
    with caplog.at_level("INFO", "eigenslide"):
        assert bring(source, patient_pattern="^([^_]+)_")[1].patients() == ["P1", "P2"]
    assert "'P1_a to P1'" in caplog.text
    (table := tmp_path / "slides.csv").write_text("PATIENT,FILENAME\n007,P1_a.h5\n007,x/P1_b.h5\n")
    with pytest.raises(InputError, match=r"'P1_a' would move from patient 'P1' to '007'.*'P1_b'"):
        bring(source, slide_table=table)
    bring(source)[1].reassign({"P1_a": "007", "P1_b": "007"})
    report, features = bring(source, slide_table=table)
    assert (report.slides_skipped, features.patients()) == (3, ["007", "P2"])
    features.reassign({"P1_b": "P2"})
    assert bring(source)[1].patients() == ["007", "P2"]
    assert bring(source, slide_table=table)[1].bag("P2").slide_ids == ("P1_b", "P2_a")
    assert [f.slide_id for f in bring(source, "new", slide_table=table)[0].failures] == ["P2_a"]


def test_clam_tensors_take_their_places_from_real_patches(bring, source, real_data, export):
    real = next((real_data / "clam-patches").glob("*.h5"))
    with pytest.raises(InputError, match="holds no features"):
        bring(real)
    for folder in ("patches", "pt_files"):
        (source / folder).mkdir(parents=True)
    shutil.copy(real, source / "patches")
    torch.save(torch.tensor(vectors(tiles=1481)).float(), source / "pt_files" / f"{real.stem}.pt")
    _, features = bring(source)
    (record,) = features.slides()
    assert (record.tile_level0, record.size_level0) == (512, (39839, 45988))
    folder = export("clam").folder
    with h5py.File(real) as theirs, h5py.File(f"{folder}/{record.slide_id}.h5") as ours:
        assert np.array_equal(ours["coords"], theirs["coords"])
        assert ours["coords"].dtype == theirs["coords"].dtype
        for name in ("patch_size", "patch_level", "downsample"):
            assert np.array_equal(ours["coords"].attrs[name], theirs["coords"].attrs[name])


def test_a_pickle_is_not_run(bring, source, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    source.mkdir()
    torch.save(Touch(), source / "bad.pt")
    torch.save(torch.tensor(vectors()).bfloat16(), source / "good.pt")
    report, _ = bring(source)
    assert (report.slides_done, len(report.failures)) == (1, 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_embedded_set_survives_the_round_trip(bring, export, tmp_path, layout):
    encoding = Encoding(
        name="../net",
        architecture="resnet18",
        weights_sha256="0" * 64,
        input_px=224,
        mean=(0.5, 0.5, 0.5),
        std=(0.2, 0.2, 0.2),
        pooling="mean",
    )
    recipe = Recipe(width=8, tiling=Tiling(), encoding=encoding)
    features = FeatureStore(tmp_path / "store").create("set", recipe)
    ids = ["../../up", "/root", "..", "a", "A", "b.svs", "=1+1", "é" * 200, "007", "empty"]
    for seed, slide_id in enumerate(ids):
        record = SlideRecord(
            slide_id=slide_id, patient_id=f"0{seed % 3}", mpp=0.2527, tile_level0=443.2
        )
        tiles = 0 if slide_id == "empty" else 5
        features.add([(record, vectors(seed, tiles), (GRID + seed)[:tiles])])
    report = export(layout)
    assert {path.name for path in tmp_path.iterdir()} == {"store", "out"}
    assert len(list((tmp_path / "out").glob("*/*.h5"))) == len(ids)
    assert_same(features, bring(tmp_path / "out", "back")[1])
    assert_same(features, bring(tmp_path / "out", "listed", slide_table=report.table)[1])

    for path in (tmp_path / "out").glob("*/*.h5"):
        with h5py.File(path, "r+") as file:
            del file.attrs["eigenslide"]
    bag = bring(tmp_path / "out", "plain", slide_table=report.table, slide_mpp=0.2527)[1]
    assert bag.patients() == ["00", "01", "02"]
    assert np.array_equal(bag.bag_of_slides(["007"]).coords, GRID + 8)


def test_scores_survive_the_round_trip_through_s3(bring, export, tmp_path, s3):
    (tmp_path / "t.csv").write_text("patient_id,probability\na,0.123456\na,0.5000001\nb,1\n")
    _, features = bring(tmp_path / "t.csv")
    export("stamp", f"{s3}/out")
    assert_same(features, bring(f"{s3}/out", "back")[1])
    assert bring(f"{s3}/out", "back")[0].slides_skipped == 2


def test_micrometres_wait_for_a_pixel_size(bring, export, source, tmp_path):
    micrometres = (GRID / 256 * 113.2).astype(np.float32)
    write(source / "a.h5", "stamp", vectors(), micrometres, tile=113.2)
    assert bring(source)[1].slides()[0].tile_level0 is None
    with h5py.File(f"{export('stamp').folder}/a.h5") as file:
        assert np.array_equal(file["coords"], micrometres)
    with pytest.raises(InputError, match="--slide-mpp"):
        export("clam", tmp_path / "clam")
    (table := tmp_path / "slides.csv").write_text("slide_id,mpp\na,0.25\n")
    for name, folder in [("set", source), ("back", tmp_path / "out")]:
        features = bring(folder, name, slide_table=table)[1]
        assert np.array_equal(features.bag("a").coords, np.rint(micrometres * 4))
    assert bring(source)[0].slides_skipped == 1


@given(st.lists(st.integers(0, 400), min_size=1), st.floats(50, 600), st.booleans())
def test_any_grid_in_micrometres_comes_back_exactly(steps, tile_um, whole):
    tile_um = round(tile_um, 0 if whole else 3)
    coords = (np.array(steps) * tile_um).astype(np.float32)
    unit = layouts.coords_unit_um(coords, tile_um)
    kept = layouts.rounded_coords(coords.astype(np.float64) / unit)
    assert np.array_equal((kept * unit).astype(np.float32), coords)


def test_export_resumes_but_replaces_nothing_unasked(bring, export, source, tmp_path):
    write(source / "a.h5", "clam", vectors())
    write(source / "b.h5", "clam", vectors(1))
    tag = bring(source)[1].pin().tag
    export("clam")
    (tmp_path / "out" / "pt_files" / "b.pt").unlink()
    assert export("clam").slides_done == 1
    write(source / "a.h5", "clam", vectors(2, tiles=3), GRID[:3])
    bring(source)
    with pytest.raises(InputError, match="--overwrite"):
        export("clam")
    assert export("clam", tag=tag).slides_skipped == 2
    export("clam", overwrite=True)
    tensor = torch.load(tmp_path / "out" / "pt_files" / "a.pt", weights_only=True)
    assert np.array_equal(tensor, vectors(2, tiles=3))

    with h5py.File(tmp_path / "out" / "h5_files" / "a.h5", "r+") as file:
        file["features"][0] = 0
    assert "have changed" in bring(tmp_path / "out", "back")[0].failures[0].reason


def test_unfinished_downloads_and_broken_links_fail_until_they_are_whole(bring, source, tmp_path):
    for seed, name in enumerate(["P1_a.h5", "P1_b.h5.part", "P2_a.h5", "Unconfirmed 1.crdownload"]):
        write(source / name, "clam", vectors(seed))
    for name in ("P2_a.h5.aria2", "P1_a.h5.partial", "notes.pdf.part", "P9_a.svs.partial"):
        (source / name).write_bytes(b"x")
    (source / "P3_a.h5").symlink_to(tmp_path / "disk" / "P3_a.h5")
    (source / "more").symlink_to(tmp_path / "disk" / "more")
    options = {"patient_pattern": "^([^_]+)"}
    report, features = bring(source, **options)
    reasons = {failure.slide_id: failure.reason for failure in report.failures}
    assert list(reasons) == ["P1_b", "P2_a", "P3_a", "Unconfirmed 1", "more"]
    assert "P1_b.h5.part" in reasons["P1_b"]
    assert "broken link" in reasons["P3_a"]
    assert [r.state for r in features.slides() if r.patient_id == "P1"] == ["done", "failed"]

    (source / "P1_b.h5.part").rename(source / "P1_b.h5")
    (source / "Unconfirmed 1.crdownload").rename(source / "P4_a.h5")
    (source / "P2_a.h5.aria2").unlink()
    for seed, name in enumerate(["P3_a.h5", "more/P5_a.h5"], 7):
        write(tmp_path / "disk" / name, "clam", vectors(seed))
    report, features = bring(source, **options)
    assert report.failures == []
    assert [record.state for record in features.slides()] == ["done"] * 6
