import numpy as np
from rich.console import Console

from eigenslide.cli.show_data import show_cohort
from eigenslide.store import FeatureStore, Recipe, SlideRecord
from eigenslide.training.describe_cohort import cohort


def test_the_reading_is_shown_and_users_text_is_not_markup(tmp_path):
    (tmp_path / "t.csv").write_text("id,y\n1,[/bold]\n2,[red]b\n3,[red]b\n[link=x]4,\n")
    report = cohort(tmp_path / "t.csv", target="y")
    assert (report.patients, report.classes) == (3, {"[red]b": 2, "[/bold]": 1})
    console = Console(width=200)
    with console.capture() as shown:
        show_cohort(report, console)
    for text in ("'[red]b' 2", "'[/bold]' is the positive class", "'[link=x]4'"):
        assert text in shown.get()


def test_both_unmatched_sides_are_shown(tmp_path):
    FeatureStore(tmp_path / "store").create("crc", Recipe(width=2)).add(
        (SlideRecord(slide_id=one, patient_id=one), np.ones((1, 2)), np.zeros((1, 2), np.int32))
        for one in ("P1", "P2", "007")
    )
    (tmp_path / "t.csv").write_text("id,y\nP1,1\np2,0\n7,0\n")
    console = Console(width=200)
    with console.capture() as shown:
        show_cohort(
            cohort(tmp_path / "t.csv", target="y", features="crc", workspace=tmp_path), console
        )
    text = " ".join(shown.get().split())
    assert "Only in the table 1: '7' Only in the store 1: '007'" in text
    assert "Share a slide 1: 'P1 = P2'" in text
