"""Jobs that start a Ray of their own."""

import os
import signal

import pytest
from embedding_runs import (
    Job,
    assert_complete,
    differing,
    has_committed,
    rows_by_slide,
)
from servers import can_mount, descendants, free_port, in_namespace, is_running, wait_until

pytestmark = pytest.mark.slow

CRAMPED = """
mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs -o size=200k none "$0/disk" || exit 99
"$@"
status=$?
cp -r "$0/disk/store" "$0/roomy" && exit $status
"""


@pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
def test_a_cramped_machine_works_until_its_disk_is_full(slides, tiny_encoder, clean, tmp_path):
    temp = tmp_path / ("long-" * 30)
    temp.mkdir()
    (tmp_path / "disk").mkdir()
    one_cpu = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    prefix = [*in_namespace(CRAMPED, tmp_path), *one_cpu]
    job = Job(
        slides, tiny_encoder, tmp_path / "disk/store", env={"TMPDIR": str(temp)}, prefix=prefix
    )
    assert "No space left on device" in job.ends_with(3)
    rows = rows_by_slide(tmp_path / "roomy")
    assert rows
    assert not differing(rows, clean)
    Job(slides, tiny_encoder, tmp_path / "roomy").ends_with(0)
    assert_complete(rows_by_slide(tmp_path / "roomy"), clean)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_stopped_driver_leaves_no_process(slides, tiny_encoder, clean, tmp_path, sent, status):
    job = Job(slides, tiny_encoder, tmp_path)
    job.reach(lambda: has_committed(tmp_path))
    started = descendants(job.process.pid)
    assert len(started) > 3
    job.process.send_signal(sent)
    wait_until(lambda: not any(map(is_running, started)), patience_s=30)
    assert ("again to resume" in job.ends_with(status)) == (sent == signal.SIGTERM)
    rows = rows_by_slide(tmp_path)
    assert rows
    assert not differing(rows, clean)


def test_an_address_where_nothing_listens_is_reported(slides, tiny_encoder, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    env = {"RAY_ADDRESS": address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    printed = Job(slides, tiny_encoder, tmp_path, env=env).ends_with(3)
    assert f"can't join the Ray cluster at RAY_ADDRESS={address}" in printed
