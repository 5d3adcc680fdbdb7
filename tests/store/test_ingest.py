from types import SimpleNamespace

import pytest
from stored_slides import RECIPE, slide

from eigenslide.core.errors import InputError
from eigenslide.store import FeatureStore, SlideRecord, ingest
from eigenslide.store.ingest import SlideWriter, diff_slides


def test_another_batchs_slide_of_the_same_name_replaces_nothing(tmp_path):
    first = tmp_path / "first.svs"
    first.touch()
    stored = SlideRecord(slide_id="1", patient_id="1", source=str(first), stamp="a")

    def todo(**changes):
        offered = [stored.model_copy(update=changes)]
        return diff_slides(offered, {"1": stored}, outdated=lambda a, b: a.stamp != b.stamp).todo

    assert todo(stamp="b")
    assert not todo(source="/copy/1.svs")
    with pytest.raises(InputError, match=r"first\.svs', and '/second/1\.svs' would replace it"):
        todo(source="/second/1.svs", stamp="b")
    first.unlink()
    assert todo(source="/second/1.svs", stamp="b")


def moves(stored, offered, *, replaced=False, **options):
    def records(patients):
        return {s: SlideRecord(slide_id=s, patient_id=p) for s, p in patients.items()}

    need = diff_slides(
        records(offered).values(), records(stored), outdated=lambda *_: replaced, **options
    )
    return need.moved | {record.slide_id: record.patient_id for record in need.todo}


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize(
    ("stored", "patient"),
    [({"s": "A"}, "B"), ({"s": "A"}, "s"), ({"s": "s", "second": "s"}, "B")],
)
def test_a_slide_never_moves_between_patients_unasked(stored, patient, replaced):
    with pytest.raises(InputError, match=r"slide 's' would move .* `store reassign"):
        moves(stored, {"s": patient}, replaced=replaced)
    assert moves(stored, {"s": patient}, replaced=replaced, may_move=True) == {"s": patient}


def test_a_slide_may_gain_a_patient_and_keeps_it_when_none_is_stated():
    assert moves({"s": "s"}, {"s": "A"}) == {"s": "A"}
    assert moves({"s": "TCGA-AA-0001-01A"}, {"s": "TCGA-AA-0001"}) == {"s": "TCGA-AA-0001"}
    for guessed in ("s", "TCGA-AA-0001"):
        assert moves({"s": "A"}, {"s": guessed}, patients_stated=False) == {}


def blank(slide_id):
    return SlideRecord(slide_id=slide_id, patient_id="p", state="no tissue")


@pytest.mark.parametrize("commit_s", [1, 20])
def test_slower_commits_come_more_rarely(monkeypatch, commit_s):
    clock = SimpleNamespace(now=0, time=lambda: clock.now)

    class SlowSet:
        def commit(self, staged):
            clock.now += commit_s

    monkeypatch.setattr(ingest, "time", clock)
    writer = SlideWriter([SlowSet()])
    for number in range(2000):
        clock.now += 1
        writer.add_without_rows([blank(str(number))])
        writer.commit_if_due()
    assert 0.05 < writer.committing_s / clock.now < 0.12


def test_an_interrupted_writer_commits_each_finished_slide_once(tmp_path):
    features = FeatureStore(tmp_path).create("set", RECIPE)
    with pytest.raises(KeyboardInterrupt), SlideWriter([features]) as writer:
        for tiles in (5, 7):
            staged = features.stage([features.tiles_of(*slide("a", "ann", tiles=tiles))])
            writer.add(staged.records, [staged])
        raise KeyboardInterrupt
    assert features.table().count_rows() == 7


def test_a_failing_commit_does_not_hide_what_stopped_the_job():
    class FullSet:
        def commit(self, staged):
            raise OSError("no space")

    with pytest.raises(KeyboardInterrupt), SlideWriter([FullSet()]) as writer:
        writer.add_without_rows([blank("a")])
        raise KeyboardInterrupt
    assert writer.store_failed


def test_a_source_cannot_contradict_the_grouping_that_a_search_saved():
    known = {"s": SlideRecord(slide_id="s", patient_id="s")}

    def moved(patient_id):
        offered = [SlideRecord(slide_id="s", patient_id=patient_id)]
        return diff_slides(offered, known, outdated=lambda *_: False, grouping={"s": "P0"}).moved

    assert (moved("s"), moved("P0")) == ({}, {"s": "P0"})
    with pytest.raises(InputError, match="from patient 'P0' to 'P1'"):
        moved("P1")
