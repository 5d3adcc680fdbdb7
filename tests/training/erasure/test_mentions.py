import pytest

from eigenslide.training.erasure.mentions import Mentions

MENTIONS = Mentions({"p1", "7", "ann", "O'Neil", "TCGA-AA-0001"}, {"p10", "p1-b", "P1", "007"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no label: 'p1', 'p10', 'p1-b', 'P1'", "no label: '[erased]', 'p10', 'p1-b', 'P1'"),
        ("'7', '007', '17' and 7 more", "'[erased]', '007', '17' and 7 more"),
        ("can't read '/scans/ann_2.svs' of ann", "can't read '/scans/[erased]_2.svs' of ann"),
        ('copies: "O\'Neil = p10"', 'copies: "[erased] = p10"'),
        ("p1 isn't up1", "[erased] isn't up1"),
    ],
)
def test_only_the_erased_ids_leave_a_note(text, expected):
    assert MENTIONS.redacted(text) == expected


def test_a_cell_is_erased_in_any_spelling_that_is_nobody_elses():
    erased, kept = ["p1", "ANN", "7.0", "tcga-aa-0001-01A"], ["p10", "P1", "007", "TCGA-AA-0002"]
    assert list(filter(MENTIONS.is_erased, erased + kept)) == erased
