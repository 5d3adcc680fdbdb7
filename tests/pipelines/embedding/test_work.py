"""Which failures are one slide's, and which end the job."""

import errno

import pytest

from eigenslide.core.errors import JobError, SlideError
from eigenslide.pipelines.embedding.work import checked_slide, classify_failure
from eigenslide.pipelines.slides.remote import storage_failure
from eigenslide.store import SlideRecord


def reading_error(record, cause):
    error = storage_failure(record.source, cause)
    error.__cause__ = cause
    return error


def test_a_lost_file_fails_alone_but_a_lost_mount_or_a_full_node_stops_the_job(tmp_path):
    record = SlideRecord(slide_id="a", patient_id="a", source=str(tmp_path / "a.svs"))
    missing = reading_error(record, FileNotFoundError())
    with pytest.raises(JobError, match="folder is now empty"):
        classify_failure(record, missing)
    (tmp_path / "b.svs").touch()
    assert classify_failure(record, missing).state == "failed"
    with pytest.raises(JobError, match="No space"):
        classify_failure(
            record, reading_error(record, OSError(errno.ENOSPC, "No space left on device"))
        )


@pytest.mark.parametrize(
    ("planned", "lost", "tolerated"),
    [(20, 4, True), (20, 5, False), (200, 10, True), (200, 11, False), (4, 3, False)],
)
def test_lost_tiles_are_counted_over_all_of_a_slides_chunks(planned, lost, tolerated):
    kept = (planned - lost) // 2, (planned - lost + 1) // 2
    chunks = [
        SlideRecord(slide_id="a", patient_id="a", tiles=tiles, tiles_lost=planned - tiles)
        for tiles in kept
    ]
    if tolerated:
        assert checked_slide(chunks).tiles_lost == lost
    else:
        with pytest.raises(SlideError, match=f"{lost} of its {planned} tiles are damaged"):
            checked_slide(chunks)
