import io
import os
import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian

from eigenslide.core.errors import InputError
from eigenslide.core.identifiers import content_of
from eigenslide.core.locations import write_file
from eigenslide.core.tables import write_csv
from eigenslide.pipelines.sources import content_digest, discover, kinds

BARCODE = "TCGA-AA-0001-01Z-00-DX1"


def png(side):
    data = io.BytesIO()
    Image.new("RGB", (side, side), "pink").save(data, "PNG")
    return data.getvalue()


TILE = png(224)


def put(root, *names, content=None):
    """Real tiles for `.png` names. Discovery opens no whole slide, so those hold their name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        usual = TILE if name.endswith(".png") else name.encode()
        (root / name).write_bytes(usual if content is None else content)
    return str(root)


def patients(source, **options):
    return {slide.slide_id: slide.patient_id for slide in discover(str(source), **options).slides}


def test_every_file_is_accepted_rejected_or_ignored(tmp_path):
    put(tmp_path, "A.SVS", "sub/a.1.svs", "b.ome.tif", "._x.svs", "notes.txt", "A_thumb.png")
    put(tmp_path, "eigenslide-workspace/masks/c.png")
    put(tmp_path, "empty.svs", content=b"")
    (tmp_path / "gone.svs").symlink_to(tmp_path / "nowhere")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    found = discover(str(tmp_path))
    assert [slide.slide_id for slide in found.slides] == ["A", "a.1", "b"]
    assert [failure.slide_id for failure in found.rejected] == ["empty", "gone"]
    ignored = {uri.rpartition("/")[2] for uri in found.ignored}
    assert ignored == {"._x.svs", "notes.txt", "A_thumb.png", "loop", "eigenslide-workspace"}
    assert pickle.loads(pickle.dumps(found.slides)) == found.slides


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (f"MSI/{BARCODE}.svs MSS/b.svs", {}, {BARCODE: "TCGA-AA-0001", "b": "b"}),
        ("P1_a.svs P1_b.svs", {"patient_pattern": "^[^_]+"}, {"P1_a": "P1", "P1_b": "P1"}),
        ("P1/a.svs", {"patient_pattern": "(.+)/"}, {"a": "P1"}),
        ("MSI/P1/he/a.svs MSS/P2/b.svs", {"patient_folders": True}, {"a": "P1", "b": "P2"}),
        (f"A/blk-AAAATCGA-{BARCODE}.png B/blk-B-{BARCODE}.png", {}, {BARCODE: "TCGA-AA-0001"}),
        ("P1/r0_c0.png P1/r0_c1.png P1/r1_c0.png P1/r1_c1.png", {}, {"P1": "P1"}),
        ("P1/9f-ab12.png P1/3c-77de.png P1/1b-0e0e.png", {}, {"P1": "P1"}),
        ("007/0.png 7/0.png H/0.png", {}, {"007": "007", "7": "7", "H": "H"}),
        ("train/MSI-H/P1/0.png test/MSS/P2/0.png", {}, {"P1": "P1", "P2": "P2"}),
        ("study/P1/tiles/0.png study/P2/tiles/0.png", {}, {"P1": "P1", "P2": "P2"}),
        ("P1/tumor/0.png P1/stroma/0.png P2/tumor/0.png", {}, {"P1": "P1", "P2": "P2"}),
        ("ann/0.png bo/0.png", {"patient_folders": True}, {"ann": "ann", "bo": "bo"}),
        ("ann/x0_y0.png bo/x0_y0.png", {}, {"ann": "ann", "bo": "bo"}),
        ("case_a/0.png case_b/0.png", {}, {"case_a": "case_a", "case_b": "case_b"}),
        ("P1/a/0.png P1/b/0.png", {"patient_folders": True}, {"P1_a": "P1", "P1_b": "P1"}),
        (
            "MSI/P1_0.png MSI/P1_1.png MSI/P2_0.png",
            {"patient_pattern": r"(P\d+)_"},
            {"P1": "P1", "P2": "P2"},
        ),
        (
            "P1-a_0.png P1-b_0.png",
            {"patient_pattern": r"(?P<slide>(?P<patient>P\d)-.)"},
            {"P1-a": "P1", "P1-b": "P1"},
        ),
    ],
)
def test_slides_and_patients_from_names(tmp_path, names, options, expected):
    assert patients(put(tmp_path, *names.split()), **options) == expected


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("x/a.svs y/a.svs", {}, "x/a.svs' and .*y/a.svs' would both be slide 'a'"),
        ("MSI/1.png MSS_JPEG/2.png", {}, "sorted by class"),
        ("0/a.png 1/b.png", {}, "sorted by class"),
        ("CMS1/0.png Gleason_4/0.png", {}, "sorted by class"),
        ("adenoma/1.png serrated/1.png", {}, "may be classes or patients"),
        ("03_COMPLEX/1.png 04_LYMPHO/1.png", {}, "may be classes or patients"),
        ("0/a.png 1/b.png 2/c.png", {}, "may be classes or patients"),
        ("A/P1_0.png A/P1_1.png A/P2_0.png A/P2_1.png", {}, r"several slides \('P1', 'P2'\)"),
        ("A/qw-P1.png A/er-P1.png A/ty-P2.png A/ui-P2.png", {}, "several slides"),
        ("P1/a/0.png P1/b/0.png P2/c/0.png", {}, "may or may not be one patient's"),
        ("MSI/001/0.png MSS/001/0.png", {}, "may or may not be one patient's"),
        ("MSI/001/0.png MSS/001/0.png", {"patient_folders": True}, "would both be slide"),
        (f"raw/{BARCODE}_0.png norm/{BARCODE}_0.png", {}, "the same tile"),
        ("A/TCGA-AA-0001.svs A/TCGA-AA-0002.svs", {"patient_folders": True}, "two patients"),
        ("a.svs", {"patient_pattern": "("}, "not a regular expression"),
        ("notes.txt", {}, "holds no slides or tiles, only 'notes.txt'"),
    ],
)
def test_patients_are_never_merged_or_split_by_a_guess(tmp_path, names, options, message):
    with pytest.raises(InputError, match=message):
        discover(put(tmp_path, *names.split()), **options)


def test_a_file_that_the_option_does_not_cover_is_rejected(tmp_path):
    put(tmp_path, "P1/P1_a.svs", "stray.svs")
    for options in ({"patient_pattern": r"P\d"}, {"patient_folders": True}):
        assert [one.slide_id for one in discover(str(tmp_path), **options).rejected] == ["stray"]


@pytest.mark.parametrize(
    ("names", "coords"),
    [
        (["t_x0_y448.png", "t_x224_y0.png"], ((0, 448), (224, 0))),
        (["t_(0, 448).png", "t_(224, 0).png"], ((0, 448), (224, 0))),
        (["t_0_448.png", "t_224_0.png"], ((0, 448), (224, 0))),
        (["t_0_1.png", "t_0_2.png"], None),
        (["1.png", "2.png"], None),
    ],
)
def test_coordinates_come_only_from_names_that_hold_pixels(tmp_path, names, coords):
    put(tmp_path / "P1", *names)
    assert [slide.tile_coords for slide in discover(str(tmp_path)).slides] == [coords]


def test_tiles_are_told_from_regions_and_small_slides(tmp_path):
    put(tmp_path, "large/region.png", content=png(1024))
    put(tmp_path, "P1/0.png", content=png(512))
    put(tmp_path, "P2/broken.tif")
    pixels = np.zeros((224, 224, 3), np.uint8)
    tifffile.imwrite(tmp_path / "P2" / "0.tif", pixels)
    tifffile.imwrite(tmp_path / "small.tif", pixels, tile=(64, 64))

    def tiles(**options):
        return {s.slide_id: len(s.tile_files) for s in discover(str(tmp_path), **options).slides}

    assert tiles() == {"P1": 1, "P2": 2, "region": 0, "small": 0}
    assert tiles(slide_mpp=0.5) == {"0": 0, "P2": 2, "region": 0, "small": 0}


def test_few_tiles_are_opened(tmp_path, monkeypatch):
    put(tmp_path, *(f"P1/{index}.png" for index in range(500)))
    put(tmp_path, "P1/region.png", content=png(1024))
    opened, is_tile = [], kinds._is_tile
    monkeypatch.setattr(kinds, "_is_tile", lambda *args: opened.append(args) or is_tile(*args))
    assert [len(slide.tile_files) for slide in discover(str(tmp_path)).slides] == [500, 0]
    assert len(opened) < 50


def test_an_mrxs_slide_includes_its_folder(tmp_path):
    put(tmp_path, "a.mrxs", "a/Slidedat.ini", "a/preview.png", "alone.mrxs")
    found = discover(str(tmp_path))
    assert [(slide.slide_id, len(slide.companions)) for slide in found.slides] == [("a", 2)]
    assert "data folder" in found.rejected[0].reason
    assert discover(str(tmp_path / "a.mrxs")).slides == found.slides


def test_a_dicom_series_is_one_slide(tmp_path):
    series = {"one/1": "1.1", "one/2": "1.1", "two/a": "1.2", "two/b": "1.2", "two/c": "1.3"}
    for name, uid in series.items():
        header = Dataset()
        header.SOPClassUID = header.SOPInstanceUID = header.SeriesInstanceUID = uid
        header.file_meta = FileMetaDataset()
        header.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        put(tmp_path, f"{name}.dcm")
        header.save_as(tmp_path / f"{name}.dcm", enforce_file_format=True)
    slides = discover(str(tmp_path)).slides
    assert {s.slide_id: len(s.companions) for s in slides} == {"a": 1, "c": 0, "one": 1}


def test_a_manifest_states_ids_and_pixel_sizes(tmp_path):
    put(tmp_path, "x/a.svs", "y/a.svs", "y/b.svs", "MSI/1.png", "MSI/2.png", "cut/1.png")
    rows = (
        "Path;Slide ID;patient_id;MPP\n../x/a.svs;a1;007;0,25\n..\\y\\a.svs;a2;007;\n"
        "../MSI/1.png;;P2;\n../MSI/2.png;;P3;\n../cut;c;P3;\n../gone.svs;;P4;\n../y/b.svs;;;\n"
    )
    put(tmp_path, "lists/all.csv", content=rows.encode())
    found = discover(str(tmp_path / "lists" / "all.csv"), slide_mpp=0.5)
    assert [
        (s.slide_id, s.patient_id, s.mpp or s.fallback_mpp, len(s.tile_files)) for s in found.slides
    ] == [
        ("P2", "P2", None, 1),
        ("P3", "P3", None, 1),
        ("a1", "007", 0.25, 0),
        ("a2", "007", 0.5, 0),
        ("c", "P3", None, 1),
    ]
    assert [failure.slide_id for failure in found.rejected] == ["b", "gone"]


def test_a_slide_table_states_patients_and_pixel_sizes(tmp_path):
    source = put(tmp_path / "in", "a.svs", "x/B.svs", "stray.svs", f"{BARCODE}.svs")
    put(tmp_path / "in", "cut/adenoma/0.png", "cut/polyp/0.png")
    rows = "FILENAME,PATIENT,mpp\nf/a.h5,007,0.25\nb.svs,007,\nadenoma,P2,\npolyp,P2,\n"
    put(tmp_path, "slides.csv", content=rows.encode())
    table = str(tmp_path / "slides.csv")
    found = discover(source, slide_table=table)
    assert {s.slide_id: (s.patient_id, s.mpp) for s in found.slides} == {
        "a": ("007", 0.25),
        "B": ("007", None),
        "adenoma": ("P2", None),
        "polyp": ("P2", None),
        BARCODE: ("TCGA-AA-0001", None),
    }
    assert [(r.slide_id, "add a row" in r.reason) for r in found.rejected] == [("stray", True)]
    (alone,) = discover(f"{source}/a.svs", slide_table=table, slide_mpp=0.5).slides
    assert (alone.patient_id, alone.mpp) == ("007", 0.25)
    assert patients(source, slide_table=table, patient_pattern="^(s)tray|TCGA.{8}")["stray"] == "s"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("id,msi\n1,MSS\n", "no column 'path'"),
        ("path,mpp\na.svs,40x\n", "line 2: mpp is '40x'"),
        ("path,patient_id\na.svs,P1\na.svs,P2\n", "would both be slide 'a'"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, rows, message):
    put(tmp_path, "a.svs", "m.csv", content=rows.encode())
    with pytest.raises(InputError, match=message):
        discover(str(tmp_path / "m.csv"))


def test_once_regions_are_given_every_slide_needs_them(tmp_path):
    put(tmp_path, "slides/a.svs", "slides/b.svs", "outlines/a.geojson")
    found = discover(str(tmp_path / "slides"), regions=str(tmp_path / "outlines"))
    assert [slide.regions_uri for slide in found.slides] == [str(tmp_path / "outlines/a.geojson")]
    assert "add b.geojson" in found.rejected[0].reason


def test_stamp_and_digest_follow_content_and_overrides_but_not_names(tmp_path):
    put(tmp_path, "a.svs", "a.geojson", content=bytes(5 * 2**20))

    def state(name, **options):
        (slide,) = discover(str(tmp_path / name), **options).slides
        return slide.stamp, content_digest(slide)

    plain = state("a.svs")
    (tmp_path / "a.svs").rename(tmp_path / "b.svs")
    assert state("b.svs") == plain
    outlined = state("b.svs", regions=str(tmp_path / "a.geojson"))
    put(tmp_path, "a.geojson")
    redrawn = state("b.svs", regions=str(tmp_path / "a.geojson"))
    stamps, digests = zip(plain, outlined, redrawn, state("b.svs", slide_mpp=0.5), strict=True)
    assert (len(set(stamps)), len(set(digests)), len(set(map(content_of, digests)))) == (4, 4, 1)
    put(tmp_path, "b.svs", content=bytes(5 * 2**20 - 1) + b"!")
    os.utime(tmp_path / "b.svs", (0, 0))
    assert not set(state("b.svs")) & set(plain)


def test_a_prefix_and_a_manifest_in_s3(s3, tmp_path):
    names = ["a.svs", "P1/0.png", "P1/1.png", ".hidden/b.svs"]
    put(tmp_path, *names)
    for name in names:
        write_file(f"{s3}/in/{name}", (tmp_path / name).read_bytes())
    remote, local = discover(f"{s3}/in/").slides, discover(str(tmp_path)).slides
    assert [slide.slide_id for slide in remote] == ["P1", "a"]
    assert list(map(content_digest, remote)) == list(map(content_digest, local))
    write_csv(f"{s3}/lists/m.csv", ["path", "patient_id"], [["../in/a.svs", "=1"]])
    assert patients(f"{s3}/lists/m.csv") == {"a": "=1"}


def test_public_tiles_slides_and_regions(real_data):
    tiles = discover(str(real_data / "crc-tiles")).slides
    assert sum(len(slide.tile_files) for slide in tiles) == 2607
    assert len({slide.patient_id for slide in tiles}) == 245
    for folder, count in (("slides", 6), ("glioma-regions", 3)):
        assert [s.tile_files for s in discover(str(real_data / folder)).slides] == [()] * count


@pytest.mark.parametrize(
    "names",
    [
        *(f"P1_b.svs.{end}" for end in ("partial", "PART", "crdownload", "filepart", "6eF5b2Aa")),
        *("P1_b.svs.0a1b2c3d.partial", "P1_b.svs_.gstmp", ".P1_b.svs.Xy12zQ"),
        *("P1_b.svs.download/P1_b.svs", "P1_b.svs P1_b.svs.aria2", "P1_b.svs.part P1_b_thumb.png"),
        "P1_b.mrxs P1_b/Slidedat.ini P1_b/Data0000.dat.part",
    ],
)
def test_an_unfinished_download_fails_under_its_own_id_and_patient(tmp_path, names):
    put(tmp_path, "P1_a.svs", "P1_a.svs.part", "notes.pdf.part", "._x.svs.part", *names.split())
    found = discover(str(tmp_path), patient_pattern="^([^_]+)_")
    assert [slide.slide_id for slide in found.slides] == ["P1_a"]
    (failure,) = found.rejected
    assert (failure.slide_id, failure.patient_id) == ("P1_b", "P1")
    assert "download is unfinished" in failure.reason


def test_an_unfinished_tile_or_dicom_file_fails_its_whole_slide(tmp_path):
    put(tmp_path, "P1/0.png", "P1/1.png.part", "P2/0.png", "P3/a.dcm", "P3/b.dcm.part")
    found = discover(str(tmp_path), patient_folders=True)
    assert [slide.patient_id for slide in found.slides] == ["P2"]
    assert [failure.patient_id for failure in found.rejected] == ["P1", "P3"]


def test_a_download_fails_alike_from_its_folder_its_manifest_and_by_name(tmp_path):
    names = [f"{BARCODE}.svs", "TCGA-AA-0002-01Z-00-DX1.svs"]
    put(tmp_path, f"u0/{names[0]}", f"u1/{names[1]}.partial", f"u0/logs/{names[0]}.parcel")
    rows = "".join(f"u{number}\t{name}\t0\t1\n" for number, name in enumerate(names))
    put(tmp_path, "gdc.txt", content=f"id\tfilename\tmd5\tsize\n{rows}".encode())
    for source, slides in {"": 1, "gdc.txt": 1, f"u1/{names[1]}.partial": 0}.items():
        found = discover(str(tmp_path / source))
        (failure,) = found.rejected
        assert (len(found.slides), failure.patient_id) == (slides, "TCGA-AA-0002")
        assert f"{names[1]}.partial" in failure.reason


def test_a_broken_link_fails_even_if_it_stood_for_a_folder(tmp_path):
    put(tmp_path, "a.svs")
    for name, target in {"b.svs": "x", "batch2": "x", "loop": "loop", "labels.csv": "x"}.items():
        (tmp_path / name).symlink_to(target)
    rejected = discover(str(tmp_path)).rejected
    assert [failure.slide_id for failure in rejected] == ["b", "batch2", "loop"]
    assert all("is a broken link to" in failure.reason for failure in rejected)
