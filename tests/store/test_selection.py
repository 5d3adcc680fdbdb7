import pytest

from eigenslide.core.errors import InputError
from eigenslide.store import SlideRecord
from eigenslide.store.ingest import needed


def test_another_batchs_slide_of_the_same_name_replaces_nothing(tmp_path):
    first = tmp_path / "first.svs"
    first.touch()
    stored = SlideRecord(slide_id="1", patient_id="1", source=str(first), stamp="a")

    def todo(**changes):
        offered = [stored.model_copy(update=changes)]
        return needed(offered, {"1": stored}, outdated=lambda a, b: a.stamp != b.stamp).todo

    assert todo(stamp="b")
    assert not todo(source="/copy/1.svs")
    with pytest.raises(InputError, match=r"first\.svs', and '/second/1\.svs' would replace it"):
        todo(source="/second/1.svs", stamp="b")
    first.unlink()
    assert todo(source="/second/1.svs", stamp="b")


def moves(stored, offered, *, replaced=False, **options):
    def records(patients):
        return {s: SlideRecord(slide_id=s, patient_id=p) for s, p in patients.items()}

    need = needed(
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
