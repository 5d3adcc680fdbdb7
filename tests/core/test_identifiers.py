import pytest

from eigenslide.core.identifiers import IdIndex, patient_id_of, slide_id_of, tcga_barcode

SLIDE = "TCGA-CK-5914-01Z-00-DX1"
UUID = "23b6e12e-dfc1-4c6f-903e-170038a0e055"


@pytest.mark.parametrize(
    ("text", "slide"),
    [
        (f"{SLIDE}.{UUID}.svs", SLIDE),
        (f"blk-WNPMGLPQTCGA-{SLIDE}.jpg", SLIDE),
        (SLIDE.lower(), SLIDE),
        ("TCGA-CK-5914-01A-11D-A37B-01", None),
        ("TCGA.CK.5914", None),
    ],
)
def test_barcode_gives_patient_hospital_and_slide(text, slide):
    assert tcga_barcode(text)[:3] == ("TCGA-CK-5914", "CK", slide)


@pytest.mark.parametrize("text", ["TCGA-CRC-DX", "TCGA-CK-59141", "007"])
def test_other_ids_are_their_own_patient(text):
    assert patient_id_of(text) == text


@pytest.mark.parametrize(
    ("name", "slide_id"),
    [
        ("a.SVS", "a"),
        ("a.1.svs", "a.1"),
        ("b.ome.tif", "b"),
        (f"{SLIDE}.{UUID}.svs", SLIDE),
        (f"{SLIDE}.{UUID}_1.png", f"{SLIDE}.{UUID}_1"),
    ],
)
def test_slide_id_of_a_file(name, slide_id):
    assert slide_id_of(name) == slide_id


def test_index_forgives_spelling_but_not_leading_zeros():
    index = IdIndex(["007", "12", "P1", "ab", "AB"])
    assert index.candidates("p 1.svs") == ["P1"]
    assert index.candidates("12.0") == ["12"]
    assert index.candidates("7") == []
    assert index.candidates("ab") == ["ab"]
    assert index.candidates("Ab") == ["AB", "ab"]
