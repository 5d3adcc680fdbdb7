import pytest

from eigenslide.core.errors import InputError
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.data.cohort import read_cohort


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
