import pytest

from eigenslide.store import SlideRecord
from eigenslide.store.errors import InputError
from eigenslide.store.selection import needed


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
