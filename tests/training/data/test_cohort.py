import pytest

from eigenslide.core.errors import InputError
from eigenslide.training.cohorts.patients import read_clinical
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.cohorts.spellings import side_of
from eigenslide.training.data.cohort import read_cohort


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "table.csv").write_text(text.replace(" / ", "\n"))
        return read_cohort(str(tmp_path / "table.csv"), LabelSettings(target="y", **options))

    return read


def labelled(*labels):
    return "id,y / " + " / ".join(f"P{index},{label}" for index, label in enumerate(labels))


def test_ids_stay_apart_and_sorted_with_their_labels(read):
    cohort = read("id,y / NA,1 / 7,0 / 007,1 / 1e5,0 /  O'Neil ,0")
    assert cohort.patient_ids == ("007", "1e5", "7", "NA", "O'Neil")
    assert cohort.targets.tolist() == [1, 0, 0, 1, 0]
    assert cohort.take([3, 1]).patient_ids == ("NA", "1e5")
    assert cohort.take(cohort.targets == 1).patient_ids == ("007", "NA")


@pytest.mark.parametrize("marker", ["", "NA", "n/a", "[Not Available]", "#N/A", "None", "'--", "-"])
def test_a_missing_label_leaves_its_patient_out(read, marker):
    cohort = read(labelled("a", "b", marker))
    assert (len(cohort), list(cohort.excluded)) == (2, ["P2"])


@pytest.mark.parametrize(
    ("labels", "options", "counts"),
    [
        (["1", "1.0", "0"], {}, {"0": 1, "1": 2}),
        (["MSI", "MSI", "msi ", "MSS"], {}, {"MSS": 1, "MSI": 3}),
        (["nonMSIH", "MSIH", "MSIH"], {}, {"nonMSIH": 1, "MSIH": 2}),
        (["WT", "Mutant", "Mutant"], {}, {"WT": 1, "Mutant": 2}),
        (["+", "+", "-"], {}, {"-": 1, "+": 2}),
        (["none", "some"], {"positive": "some"}, {"none": 1, "some": 1}),
        (["a", "b", "b"], {}, {"b": 2, "a": 1}),
        (["yes", "no"], {"positive": "NO"}, {"yes": 1, "no": 1}),
        (["a", "b"], {"negative": "b"}, {"b": 1, "a": 1}),
        (["c10", "c2", "c1"], {}, {"c1": 1, "c2": 1, "c10": 1}),
        (["MSI-H", "MSI-L", "MSS"], {"positive": "MSI-H"}, {"MSI-L or MSS": 2, "MSI-H": 1}),
        (["a", "b", "c"], {"positive": "a", "negative": "c"}, {"c": 1, "a": 1}),
        (["a", "b", "c"], {"positive": ["a", "b"]}, {"c": 1, "a or b": 2}),
        (["a", "b", "c", "d"], {"relabel": ["b=c", "d="]}, {"c": 2, "a": 1}),
    ],
)
def test_classes_end_with_the_positive_one(read, labels, options, counts):
    assert list(read(labelled(*labels), **options).counts().items()) == list(counts.items())


@pytest.mark.parametrize("value", ["not sequenced", "non-informative", "no tissue", "-1"])
def test_a_value_that_only_sounds_negative_is_not_pooled(read, value):
    with pytest.raises(InputError, match="--negative"):
        read(labelled("1", "0", value), positive="1")


def test_a_denial_of_the_positive_class_is_pooled_and_a_failed_test_is_left_out(read):
    cohort = read(labelled("V600E", "WT", "non-V600E", "Not assessable"), positive="V600E")
    assert cohort.counts() == {"WT or non-V600E": 2, "V600E": 1}


def test_choices_are_stated(read):
    assert "'a' is the positive class, being the rarer" in read(labelled("a", "b", "b")).notes[0]
    pooled = read(labelled("MSI-H", "MSI-L", "MSS"), positive="MSI-H")
    assert "'MSI-L', 'MSS' are pooled" in pooled.notes[0]


def test_test_labels_do_not_choose_the_positive_class(read):
    text = "id,y,s / 1,a,train / 2,b,train / 3,b,val / 4,a,test / 5,a,test"
    assert read(text, split_column="s").task.classes == ("b", "a")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (labelled("a", "b", "c"), {"positive": "a"}, "'b', 'c' beside the positive 'a'"),
        (labelled("MSI", "MSS", "equivocal"), {"positive": "MSI"}, "--negative"),
        (labelled("a", "b"), {"positive": "z"}, "no value 'z'; it has 'a', 'b'"),
        (labelled("a", "a"), {}, "only the class 'a'"),
        (labelled(*range(30)), {"task": "classification"}, "measurements"),
        ("id,y / P1,a / P2,b / P1,b", {}, "'P1'.*'a' on line 2 and 'b' on line 4"),
        ("id,y / 1,a / 2,b / 1,c", {"positive": "a", "negative": "b"}, "conflicting"),
        ("id,y / 1,a / 2,b / 1,c", {"relabel": "c="}, "conflicting"),
        ("id,y / TCGA-AA-0001-01A,a / TCGA-AA-0001-11A,b", {}, "'TCGA-AA-0001' has conflicting"),
        ("id,y,s / 1,a,train / 2,b,test / 1,a,test", {"split_column": "s"}, "learned from"),
        ("id,y,f / 1,a,0 / 2,b,1 / 1,a,1", {"fold_column": "f"}, "learned from"),
        ("id,y,s / 1,a,train / 2,b,extra", {"split_column": "s"}, "line 3.*'extra'"),
        ("id,y,s / 1,a,left / 2,b,Liver", {"side_column": "s"}, "line 3.*'Liver'"),
        ("id,y,s / 1,a, / 2,b,", {"side_column": "s"}, "no value for any patient"),
        (labelled("a", "b"), {"prior_column": "Y"}, "is the target"),
        ("u,v,y / 1,3,a / 2,4,b", {}, "--id-column with one of 'u', 'v'"),
        ("patient,subject,y / 1,3,a / 2,4,b", {}, "--id-column"),
        ("id,y / 1.23457E+18,a / 2,b", {}, "spreadsheet has rounded"),
    ],
)
def test_doubt_is_refused(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_agreeing_rows_merge_under_the_widest_id(read):
    cohort = read("slide_id,case_id,y / s1,P1,a / s2,P1,A / s3,P1, / s4,P2,b")
    assert cohort.slide_names == {"P1": ("s1", "s2", "s3"), "P2": ("s4",)}
    assert cohort.patient_ids == ("P1", "P2")


def test_other_columns_follow_their_patients(read):
    cohort = read(
        "id,y,site,h,s,f / 4,a,C18.7,North,Training,10 / 3,b,Caecum,north,VALID,9"
        " / 2,a,,,held-out, / 1,b,rectum,South,,9",
        side_column="site",
        hospital_column="h",
        split_column="s",
        fold_column="f",
    )
    assert cohort.clinical == (None, "right", "left")
    assert cohort.hospitals == ("unknown", "North", "North")
    assert cohort.splits == ("test", "val", "train")
    assert cohort.folds.tolist() == [-1, 0, 1]
    assert cohort.excluded == {"1": "no split"}


@pytest.mark.parametrize(
    ("side", "sites"),
    [
        ("right", "R|Right-sided|Ascending_Colon|Hepatic flexure of colon|C18.0|c182|proximal"),
        ("left", "Left colon|Splenic Flexure|Rectosigmoid Junction|Rectum, NOS|C19|C20.9 Rectum"),
        (None, "Transverse_Colon|Colon, NOS|C18.4|C18.9|undefined|[Discrepancy]|"),
    ],
)
def test_sites_give_sides(side, sites):
    assert {side_of(site) for site in sites.split("|")} == {side}


def test_clinical_values_are_found_under_the_stores_spelling(tmp_path):
    (tmp_path / "t.csv").write_text("patient,site\np1.svs,cecum\n007,rectum\nP3,NA\n")
    (values,) = read_clinical(str(tmp_path / "t.csv"), ["Site"], sides=True)
    assert (values["P1"], values["007"], values["P3"]) == ("right", "left", None)
    assert "7" not in values


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("TCGA-CRC-DX_CLINI.xlsx", {"target": "MSIStatus", "positive": "MSI-H"}, [389, 65]),
        ("liu.xlsx", {"target": "MSI Status"}, [142, 143, 634]),
        ("cbioportal_glioma_samples.txt", {"target": "IDH_STATUS"}, [538, 457]),
        ("cbioportal_glioma_samples.txt", {"target": "IDH status"}, [538, 457]),
        (
            "nationwidechildrens.org_clinical_patient_coad.txt",
            {"target": "gender", "side_column": "anatomic_neoplasm_subdivision"},
            [243, 216],
        ),
    ],
)
def test_published_tables(real_data, name, options, counts):
    cohort = read_cohort(str(real_data / "clinical" / name), LabelSettings(**options))
    assert list(cohort.counts().values()) == counts
    codes = tuple(patient[5:7] for patient in cohort.patient_ids)
    assert (
        "MD Anderson Cancer Center" in cohort.hospitals
        if "cbio" in name
        else cohort.hospitals == codes
    )


def test_published_sites_give_the_published_sides(real_data):
    uri = str(real_data / "crc-scores" / "patients.csv")
    (sides,) = read_clinical(uri, ["side"], sides=True)
    assert set(sides.values()) == {"left", "right", None}
    assert read_clinical(uri, ["anatomic_site"], sides=True) == [sides]
