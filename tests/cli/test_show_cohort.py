from rich.console import Console

from eigenslide.cli.show_cohort import show_cohort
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
