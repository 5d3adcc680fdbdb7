import pytest

from eigenslide.store.errors import InputError
from eigenslide.store.records import SlideRecord
from eigenslide.training.cohorts.join import join
from eigenslide.training.cohorts.read import read_cohort
from eigenslide.training.cohorts.settings import LabelSettings


def slide(slide_id, patient_id=None, **fields):
    return SlideRecord(slide_id=slide_id, patient_id=patient_id or slide_id, **fields)


@pytest.fixture
def joined(tmp_path):
    def joined(text, *records, slide_table=None, **options):
        (tmp_path / "labels.csv").write_text(text.replace(" / ", "\n"))
        if slide_table:
            (tmp_path / "slides.csv").write_text(slide_table.replace(" / ", "\n"))
            options["slide_table"] = tmp_path / "slides.csv"
        settings = LabelSettings(target="y", **options)
        return join(read_cohort(str(tmp_path / "labels.csv"), settings), records)

    return joined


def test_everyone_is_accounted_for(joined):
    result = joined(
        "id,y / p 1.svs,1 / P2,0 / 7,1 / blank,0 / unlabelled,",
        slide("a", "P1"),
        slide("b", "P1"),
        slide("c", "P1", state="failed"),
        slide("P2"),
        slide("007"),
        slide("blank", state="no tissue"),
        slide("unlabelled"),
    )
    assert result.slides == {"P1": ("a", "b"), "P2": ("P2",)}
    assert (result.cohort.patient_ids, result.cohort.labels.tolist()) == (("P1", "P2"), [1, 0])
    assert result.only_in_table == ("7",)
    assert result.only_in_store == ("007", "unlabelled")
    assert result.without_tiles == {"blank": "no tissue"}


def test_a_loose_spelling_never_takes_another_rows_patient(joined):
    assert joined("id,y / ab,1 / AB, / c,0", slide("AB"), slide("c")).only_in_table == ("ab",)
    with pytest.raises(InputError, match="could be any of 'AB', 'ab'"):
        joined("id,y / Ab,1 / c,0", slide("AB"), slide("ab"))


def test_rows_of_slides_become_the_stores_patients(joined):
    records = slide("a", "P1"), slide("b", "P1"), slide("c", "P2")
    assert joined("slide_id,y / a,1 / b,1 / c,0", *records).cohort.patient_ids == ("P1", "P2")
    with pytest.raises(InputError, match=r"one patient in the store, 'P1'.*labels"):
        joined("slide_id,y / a,1 / b,0", *records)
    with pytest.raises(InputError, match="conflicting splits"):
        joined("slide_id,y,s / a,1,train / b,1,test / c,0,test", *records, split_column="s")


def test_tcga_samples_meet_tcga_slides(joined):
    slides = ("TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0001-01Z-00-DX2")
    result = joined("sample,y / tcga-aa-0001-01,1 / TCGA-AA-0002-01,0", *map(slide, slides))
    assert result.slides == {"TCGA-AA-0001": slides}


@pytest.mark.parametrize(
    ("labels", "slide_table"),
    [
        ("case_id,slide_id,y / P1,a,1 / P1,b,1 / P2,c,0", None),
        ("PATIENT,y / P1,1 / P2,0", "FILENAME,PATIENT / x/a.h5,P1 / b.h5,p1 / c,P2 / d,P9"),
    ],
    ids=["CLAM", "STAMP"],
)
def test_tables_say_which_slides_make_a_patient(joined, labels, slide_table):
    result = joined(labels, *map(slide, "abcd"), slide_table=slide_table)
    assert result.slides == {"P1": ("a", "b"), "P2": ("c",)}
    assert result.only_in_store == ("d",)


def test_tables_cannot_split_a_slide_or_a_stored_patient(joined):
    with pytest.raises(InputError, match="both belong to 'a'"):
        joined("case_id,slide_id,y / P1,a,1 / P2,a,0", slide("a"))
    with pytest.raises(InputError, match="both belong to 'X'"):
        joined("case_id,slide_id,y / P1,a,1 / P2,b,0", slide("a", "X"), slide("b", "X"))


def test_copies_chain_into_groups(joined):
    result = joined(
        "id,y / A,1 / B,0 / C,1 / D,0 / E,0",
        slide("A", digest="one"),
        slide("b1", "B", digest="one+other-mpp"),
        slide("b2", "B", digest="two"),
        slide("C", digest="two"),
        slide("D"),
        slide("E"),
    )
    assert result.copies == (("A", "B", "C"),)
