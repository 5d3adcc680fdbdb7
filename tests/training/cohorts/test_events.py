from contextlib import nullcontext

import pytest

from eigenslide.core.errors import InputError
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.data.cohort import read_cohort
from eigenslide.training.tasks.covariates import Covariate


@pytest.fixture
def read(tmp_path):
    def read(events, *, column="status", times=None, **options):
        rows = zip(times or range(1, len(events) + 1), events, strict=True)
        lines = [f"p{n};{time};{event}" for n, (time, event) in enumerate(rows)]
        (tmp_path / "t.csv").write_text("\n".join([f"id;os_days;{column}", *lines]))
        settings = LabelSettings(**{"target": "os_days", "event_column": column} | options)
        return read_cohort(str(tmp_path / "t.csv"), settings)

    return read


@pytest.mark.parametrize(
    "events",
    [
        ("1:DECEASED", "0:LIVING"),
        ("1:Recurred/Progressed", "0:DiseaseFree"),
        ("1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"),
        ("Dead", "alive "),
        ("DECEASED", "LIVING"),
        ("yes", "No"),
        ("TRUE", "FALSE"),
        ("1.0", "0.0"),
        ("event", "censored"),
    ],
)
def test_events_are_read_as_tables_spell_them(read, events):
    cohort = read([*events, "[Not Available]"])
    assert (cohort.task.name, cohort.targets.tolist()) == ("survival", [[1, 1], [2, 0]])
    assert cohort.excluded == {"p2": "status is unknown"}


@pytest.mark.parametrize(
    ("column", "events"),
    [
        ("status", ("2", "1")),
        ("censorship", ("0", "1")),
        ("alive", ("no", "yes")),
        ("status", ("a", "b")),
        ("status", ("0:DECEASED", "1:LIVING")),
    ],
)
def test_an_ambiguous_coding_is_refused_until_the_event_is_named(read, column, events):
    with pytest.raises(InputError, match=r"can't tell which.*--positive"):
        read(events, column=column)
    assert read(events, column=column, positive=events[0]).targets[:, 1].tolist() == [1, 0]


def test_a_negative_time_is_left_out_and_a_time_of_zero_is_kept(read):
    cohort = read("1110", times=["-3", "0", "2,5", "9"])
    assert cohort.excluded == {"p0": "os_days is negative"}
    assert cohort.targets[:, 0].tolist() == [0, 2.5, 9]
    assert any("time of 0" in note and "'p1'" in note for note in cohort.notes)


def test_times_beside_their_events_do_not_pass_for_a_measurement(read):
    with pytest.raises(InputError, match="pass --event-column os_event"):
        read("01" * 15, column="os_event", event_column=None)
    assert (
        read("01" * 15, column="os_event", event_column=None, task="regression").task.name
        == "regression"
    )


def test_naming_one_event_does_not_censor_its_synonym(read):
    with pytest.raises(InputError, match="'Deceased' in column 'status' seems to mean the same"):
        read(["Dead", "Deceased", "Alive"], positive="Dead")


@pytest.mark.parametrize(
    ("name", "is_time"),
    [
        *(
            (name, True)
            for name in ("survival_months", "OS.time", "days_to_death", "follow_up_days")
        ),
        *((name, False) for name in ("smoking_years", "age_years", "dose_days", "survivin")),
    ],
)
def test_a_follow_up_time_is_known_by_its_name(tmp_path, name, is_time):
    rows = [f"p{n},{n},{n % 2}" for n in range(30)]
    (tmp_path / "t.csv").write_text("\n".join([f"id,{name},smoking", *rows]))
    with pytest.raises(InputError, match="--event-column") if is_time else nullcontext():
        assert (
            read_cohort(str(tmp_path / "t.csv"), LabelSettings(target=name)).task.name
            == "regression"
        )


def test_groups_of_numbers_and_none_are_categories_of_a_covariate(tmp_path):
    (tmp_path / "t.csv").write_text("id,y,age,drug\n1,a,<50,None\n2,b,>=50,Chemo\n3,a,<50,NA")
    settings = LabelSettings(target="y", covariate=("age", "drug"))
    cohort = read_cohort(str(tmp_path / "t.csv"), settings)
    age, drug = (Covariate.fit(*each) for each in cohort.covariates.items())
    assert (list(age.categories), list(drug.categories)) == (["<50", ">=50"], ["Chemo", "None"])
    assert (drug.read("none"), drug.read("NA")) == ("None", None)
    assert "covariate 'drug' is missing for 1 of 3 patients" in cohort.notes
