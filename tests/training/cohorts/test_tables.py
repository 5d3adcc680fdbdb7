import pytest

from eigenslide.core.errors import InputError
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.cohorts.spellings import numbers_in
from eigenslide.training.data.cohort import read_cohort

LABELS = "patient_id,y,project / P1,1,KIRC / P2,0,kirc / P3,1,KIRP / P4,0,KIRC / P5,1,KIRC"
CLINICAL = "Case;Age;tumour stage / p4;71,5;II / p1;60;I / p2;55;II / p3;80;NA / p9;1;I"


@pytest.fixture
def read(tmp_path):
    def read(*tables, **options):
        for number, text in enumerate(tables):
            (tmp_path / f"{number}.csv").write_text(text.replace(" / ", "\n"))
        files = [str(tmp_path / f"{number}.csv") for number in range(len(tables))]
        return read_cohort(files, LabelSettings(target="y", **options))

    return read


def test_tables_are_joined_by_patient_in_either_order(read):
    for tables in ((LABELS, CLINICAL), (CLINICAL, LABELS)):
        cohort = read(*tables, covariate="age")
        pairs = zip(map(str.upper, cohort.patient_ids), cohort.covariates["Age"], strict=True)
        assert dict(pairs) == {"P1": "60", "P2": "55", "P3": "80", "P4": "71.5", "P5": None}


def test_tables_that_disagree_or_share_nobody_are_refused(read):
    with pytest.raises(InputError, match=r"conflicting values of 'y'.*0\.csv.*1\.csv"):
        read(LABELS, "id,y / P1,0")
    with pytest.raises(InputError, match="can't be joined"):
        read(LABELS, "id,age / Q1,3")
    assert len(read(LABELS, "id,Y / Q1,0")) == 6


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("project = 'KIRC' and age > 50", "P1 P2 P4"),
        ("\"tumour stage\" in ('I', 'II') and not AGE between 50 and 59", "P1 P4"),
        ("age is null or patient_id = 'P2'", "P2 P5"),
    ],
)
def test_where_keeps_the_rows_that_match(read, where, kept):
    cohort = read(LABELS, CLINICAL, where=where)
    assert " ".join(cohort.patient_ids) == kept
    assert cohort.excluded["P3"] == "doesn't match --where"


@pytest.mark.parametrize(
    "where",
    [
        "project = KIRC",
        "y = 1; select 1",
        "y in (select * from read_csv('{}/0.csv'))",
        "__import__('os').getpid()",
        "project = 'none'",
    ],
)
def test_where_is_one_condition_and_reads_no_file(read, tmp_path, where):
    with pytest.raises(InputError, match="--where"):
        read(LABELS, where=where.format(tmp_path))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,200", "7"], [None, 7]),
        (["1,200", "7,5"], [1.2, 7.5]),
        (["1,200", "7.5", "1,000,000"], [1200, 7.5, 1e6]),
        (["1.200,5", "0,125", "2.000"], [1200.5, 0.125, 2000]),
        (["1\u00a0081,5", "2 000 000", "1'200", "3 4"], [1081.5, 2e6, 1200, None]),
        ([">89", "12 %", "−3", "1e-3", "1.2.3", "nan"], [89, 12, -3, 0.001, None, None]),
    ],
)
def test_a_column_shows_what_its_commas_mean(cells, numbers):
    assert list(map(numbers_in(cells).get, cells)) == numbers
