import os

import pytest
from embedding_runs import SLIDES, Job, rows_by_slide
from slide_files import scene, write_tiff


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def slides(tmp_path_factory):
    """Every fifth slide is large enough to be cut into chunks."""
    folder = tmp_path_factory.mktemp("cohort") / "slides"
    folder.mkdir()
    for number in range(SLIDES):
        side, corner = 544 if number % 5 == 1 else 128, 400 + 20 * number
        pixels = scene()[corner : corner + side, corner : corner + side]
        write_tiff(folder / f"s{number:02}.svs", pixels)
    return folder


@pytest.fixture(scope="session")
def clean(slides, tiny_encoder, tmp_path_factory):
    """The rows of a job on one machine that nothing disturbed."""
    store = tmp_path_factory.mktemp("clean")
    Job(slides, tiny_encoder, store).ends_with(0)
    rows = rows_by_slide(store)
    assert sorted(set(map(len, rows.values()))) == [16, 289]
    assert len(rows) == SLIDES
    return rows
