import pytest

from eigenslide.core.errors import InputError
from eigenslide.store import SlideRecord
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.data.cohort import read_cohort
from eigenslide.training.data.join import join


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
        return join(
            read_cohort(str(tmp_path / "labels.csv"), settings),
            records,
            slide_type=settings.slide_type,
        )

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
    assert (result.cohort.patient_ids, result.cohort.targets.tolist()) == (("P1", "P2"), [1, 0])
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
    with pytest.raises(InputError, match=r"one patient, 'P1'.*labels"):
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


@pytest.mark.parametrize("other", ["p1", "P 1", "P1.svs"])
def test_two_spellings_of_one_id_must_agree(joined, other):
    records = slide("a", "P1"), slide("b", "P2")
    with pytest.raises(InputError, match="are one patient, 'P1', but have conflicting labels"):
        joined(f"id,y / P1,1 / {other},0 / P2,0", *records)
    agreeing = joined(f"id,y / P1,1 / {other},1 / P2,0", *records)
    assert (agreeing.cohort.patient_ids, agreeing.only_in_table) == (("P1", "P2"), ())


def test_two_spellings_of_a_case_list_one_patients_slides(joined):
    table, records = "case_id,slide_id,y / P1,a,1 / p1,b,{} / P2,c,0", list(map(slide, "abc"))
    assert joined(table.format(1), *records).slides == {"P1": ("a", "b"), "P2": ("c",)}
    with pytest.raises(InputError, match="conflicting labels"):
        joined(table.format(0), *records)


def test_ids_that_the_store_keeps_apart_are_two_patients(joined):
    assert joined("id,y / AB,1 / ab,0", slide("AB"), slide("ab")).cohort.targets.tolist() == [1, 0]


KINDS = {"DX": "01Z-00-DX1", "TS": "01A-01-TS1", "normal": "11A-01-BS1", "spread": "06Z-00-DX1"}


def tcga(*kinds_of_each):
    return [
        slide(f"TCGA-ZZ-{n:04}-{KINDS[kind]}", f"TCGA-ZZ-{n:04}")
        for n, kinds in enumerate(kinds_of_each)
        for kind in kinds.split()
    ]


def kinds_in(result):
    names = {code: kind for kind, code in KINDS.items()}
    return {int(p[-4:]): [names[s[13:]] for s in own] for p, own in result.slides.items()}


@pytest.mark.parametrize(
    ("stored", "options", "used"),
    [
        (["DX TS normal", "TS normal"], {}, {0: ["DX"]}),
        (["TS normal", "TS"], {}, {0: ["TS"], 1: ["TS"]}),
        (["DX TS normal", "TS"], {"slide_type": "frozen"}, {0: ["TS"], 1: ["TS"]}),
        (["DX normal", "TS"], {"slide_type": "all"}, {0: ["DX", "normal"], 1: ["TS"]}),
    ],
)
def test_bags_hold_diagnostic_tumour_slides_where_the_cohort_has_them(
    joined, stored, options, used
):
    records = tcga(*stored)
    result = joined("id,y / TCGA-ZZ-0000,1 / TCGA-ZZ-0001,0", *records, **options)
    assert kinds_in(result) == used
    assert len(result.slides_left_out) == len(records) - sum(map(len, used.values()))
    assert len(result.without_tiles) == 2 - len(used)


@pytest.mark.parametrize("header", ["sample,y", "patient_id,sample_id,y"])
def test_a_samples_label_covers_that_sample_alone(joined, header):
    labels = {"0000-01": 1, "0001-11": 0, "0002-11": 0, "0003-01": 1, "0003-11": 0}
    rows = [
        f"TCGA-ZZ-{sample[:4]}," * ("patient" in header) + f"TCGA-ZZ-{sample},{label}"
        for sample, label in labels.items()
    ]
    result = joined(" / ".join([header, *rows]), *tcga("DX spread", "DX", "DX normal", "DX normal"))
    assert kinds_in(result) == {0: ["DX"], 2: ["normal"], 3: ["DX"]}
    assert result.cohort.targets.tolist() == [1, 0, 1]
    assert "another sample" in result.without_tiles["TCGA-ZZ-0001"]


def test_a_numbered_file_is_no_normal_sample(joined):
    records = slide("TCGA-ZZ-0000_11", "TCGA-ZZ-0000"), *tcga("", "DX")
    assert not joined("id,y / TCGA-ZZ-0000,1 / TCGA-ZZ-0001,0", *records).slides_left_out


def test_slides_barcodes_give_the_hospital_of_a_case_with_another_id(joined):
    records = slide("TCGA-AA-0001-01Z-00-DX1"), slide("TCGA-BB-0002-01Z-00-DX1")
    table = f"case_id,slide_id,y / x,{records[0].slide_id},1 / z,{records[1].slide_id},0"
    assert joined(table, *records).cohort.hospitals == ("AA", "BB")


def test_a_spelling_whose_label_is_left_out_still_conflicts(joined):
    table, options = "id,y / P1,b / p1,c / P2,a", {"positive": "a", "negative": "b"}
    with pytest.raises(InputError, match="conflicting labels"):
        joined(table, slide("P1"), slide("P2"), **options)
    assert len(joined(table, slide("P1"), slide("p1"), slide("P2"), **options).cohort) == 2
