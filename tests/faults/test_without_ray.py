"""The rules behind a job's conduct under faults and at scale."""

import errno
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from servers import S3Server

from eigenslide.core.errors import InputError, JobError
from eigenslide.core.locations import filesystem
from eigenslide.pipelines.embedding import job as assembler
from eigenslide.pipelines.embedding.planner import Planner, most_unit_tiles, pack
from eigenslide.pipelines.embedding.work import FileRun, Piece, blame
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
        blame(record, missing)
    (tmp_path / "b.svs").touch()
    assert blame(record, missing).state == "failed"
    with pytest.raises(JobError, match="No space"):
        blame(record, reading_error(record, OSError(errno.ENOSPC, "No space left on device")))


@pytest.mark.parametrize("job_slides", [1, 100, 5_000, 100_000])
def test_units_are_enough_to_share_out_and_too_few_to_swell_the_manifest(job_slides):
    tiles, group = 10_000, min(job_slides, 64)
    planner = Planner(None, 1024, most_unit_tiles(1024), job_slides, [], None)
    record = SlideRecord(slide_id="s", patient_id="p", tiles=tiles)
    slide = Piece(record, FileRun(range(tiles), np.zeros((tiles, 2), np.int32), None))
    units = len(pack([slide] * group, planner.unit_tiles([tiles] * group))) * job_slides / group
    assert min(10 * job_slides, 15_000) <= units <= 40_000


@pytest.mark.parametrize("commit_s", [1, 20])
def test_slower_commits_come_more_rarely(monkeypatch, commit_s):
    clock = SimpleNamespace(now=0, committing=0, time=lambda: clock.now)

    class SlowSet:
        def commit(self, staged):
            clock.now += commit_s
            clock.committing += commit_s

    monkeypatch.setattr(assembler, "time", clock)
    collecting = assembler.Assembler([SlowSet()])
    for number in range(2000):
        clock.now += 1
        collecting.settle(SlideRecord(slide_id=str(number), patient_id="p", state="no tissue"))
        collecting.commit_if_due()
    assert 0.05 < clock.committing / clock.now < 0.12


def test_lance_and_pyarrow_sign_with_the_profiles_keys_and_region(tmp_path, monkeypatch):
    from moto.server import DomainDispatcherApplication

    s3, signatures, serve = S3Server(tmp_path), set(), DomainDispatcherApplication.__call__

    def witness(application, request, respond):
        signed = re.search(r"Credential=(\w+)/\d+/([\w-]+)", request["HTTP_AUTHORIZATION"])
        signatures.add((request["HTTP_USER_AGENT"].startswith("aws-sdk-cpp"), *signed.groups()))
        return serve(application, request, respond)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", witness)
    program = (
        "from eigenslide.store import FeatureStore, Recipe\n"
        f"FeatureStore({s3.uri!r}).create('set', Recipe(width=2, imported={{'from': 'test'}}))"
    )
    try:
        subprocess.run([sys.executable, "-c", program], env=os.environ | s3.env, check=True)
    finally:
        s3.stop()
    assert signatures == {(by_pyarrow, "test", "eu-north-1") for by_pyarrow in (True, False)}


def test_a_profile_that_doesnt_exist_is_refused(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_PROFILE", "misspelt")
    with pytest.raises(InputError, match="misspelt"):
        filesystem("s3://bucket")
