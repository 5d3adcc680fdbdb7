"""Small files that stand for a great deal of memory."""

import gzip
import zipfile

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import eigenslide
from eigenslide.core import unpacking
from eigenslide.core.errors import InputError
from eigenslide.core.tables import read_table

VECTORS = np.random.default_rng(0).normal(size=(10, 8)).astype(np.float32)
COORDS = np.arange(20).reshape(10, 2)
ZEROS = np.zeros((100_000, 8), np.float32)
TOO_FAR = "over the limit of 100 times"


@pytest.fixture(autouse=True)
def small_allowance(monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_UNQUESTIONED_BYTES", 10**6)


def write_hdf5(path, *, rows_written=0, **arrays):
    with h5py.File(path, "w") as file:
        for name, given in (
            {"features": {"data": VECTORS}, "coords": {"data": COORDS}} | arrays
        ).items():
            created = file.create_dataset(name, dtype="f4", **given)
            if "data" not in given and rows_written:
                created[:rows_written] = 1


def failures_beside_a_good_file(folder):
    write_hdf5(folder / "good.h5", features={"data": VECTORS, "compression": 9, "chunks": (3, 8)})
    report = eigenslide.import_features(folder, features="set", store=folder / "store")
    assert (report.slides_done, report.tiles) == (1, 10)
    return " ".join(failure.reason for failure in report.failures)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"features": {"shape": (10, 50_000_000)}}, TOO_FAR),
        ({"features": {"shape": (50_000_000, 8), "chunks": (1, 8)}}, TOO_FAR),
        ({"coords": {"shape": (500_000_000, 2)}}, TOO_FAR),
        ({"features": {"data": ZEROS, "compression": 9, "chunks": ZEROS.shape}}, TOO_FAR),
        (
            {
                "features": {
                    "data": VECTORS,
                    "compression": 9,
                    "chunks": ZEROS.shape,
                    "maxshape": (None, 8),
                }
            },
            TOO_FAR,
        ),
        ({"features": {"shape": (10, 8)}}, "not all of them were written"),
        ({"coords": {"shape": (10, 2)}}, "not all of them were written"),
        ({"features": {"shape": (10, 8), "chunks": (1, 8)}, "rows_written": 9}, "not all of them"),
    ],
)
def test_an_hdf5_file_must_hold_what_it_declares(tmp_path, arrays, cause):
    write_hdf5(tmp_path / "bad.h5", **arrays)
    assert cause in failures_beside_a_good_file(tmp_path)


def test_a_tensor_that_repeats_one_value_is_refused(tmp_path):
    torch.save(torch.zeros(1).expand(50_000_000, 8), tmp_path / "bad.pt")
    assert TOO_FAR in failures_beside_a_good_file(tmp_path)


def test_a_tensor_in_a_deflated_archive_is_refused(tmp_path):
    torch.save(torch.from_numpy(ZEROS)[:10], tmp_path / "plain")
    with (
        zipfile.ZipFile(tmp_path / "plain") as plain,
        zipfile.ZipFile(tmp_path / "bad.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert TOO_FAR in failures_beside_a_good_file(tmp_path)


@pytest.mark.parametrize("kind", ["rows", "text", "gzip"])
def test_a_table_that_expands_too_far_is_refused_by_both_readers(tmp_path, kind):
    if kind == "gzip":
        path = tmp_path / "t.csv.gz"
        path.write_bytes(gzip.compress(b"patient_id,probability\n" + b"a,1\n" * 2_000_000))
    else:
        path = tmp_path / "t.parquet"
        ids = ["a"] * 500_000 if kind == "rows" else ["a" * 10_000] * 1000
        parquet.write_table(pa.table({"patient_id": ids, "probability": [1.0] * len(ids)}), path)
    with pytest.raises(InputError, match=TOO_FAR):
        read_table(str(path))
    with pytest.raises(InputError, match=TOO_FAR):
        eigenslide.import_features(path, features="set", store=tmp_path / "store")


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False, "column_encoding": {"patient_id": "DELTA_BYTE_ARRAY"}}],
)
def test_a_large_compressed_table_of_real_scores_is_read(tmp_path, options):
    scores = np.random.default_rng(0).random(200_000).round(2)
    ids = np.repeat([f"TCGA-AA-{n:04}" for n in range(20)], 10_000)
    table = pa.table({"patient_id": ids, "probability": scores, "file": [["a"]] * len(ids)})
    parquet.write_table(table, tmp_path / "t.parquet", compression="zstd", **options)
    report = eigenslide.import_features(tmp_path / "t.parquet", features="set", workspace=tmp_path)
    assert report.tiles == 200_000


def test_a_stray_value_far_from_a_table_is_refused_but_a_stray_format_is_not(tmp_path):
    book, path = openpyxl.Workbook(), str(tmp_path / "t.xlsx")
    book.active.append(["patient", "y"])
    book.active.append(["P1", 1])
    book.active["CV1000000"].number_format = "0.0"
    book.save(path)
    assert read_table(path).rows == [["P1", "1"]]
    book.active["CV1000000"] = 1
    book.save(path)
    with pytest.raises(InputError, match="spans 1,000,000 rows and 100 columns"):
        read_table(path)
