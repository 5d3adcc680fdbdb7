"""Running the folds on Ray Train, one after another, each across all workers.

Import this module only while connected to Ray.
"""

import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from typing import Any
from uuid import uuid4

import ray
import torch
from ray import train
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from eigenslide.core.errors import EigenslideError, JobError
from eigenslide.core.locations import filesystem, read_file, write_file
from eigenslide.core.progress import track
from eigenslide.training.finetuning.job import Job, Placement
from eigenslide.training.finetuning.loop import train_fold

RESTARTS_AFTER_A_CRASH = 2
_PROGRESS_EVERY_S = 2


def train_folds(job: Job, placement: Placement) -> None:
    files, path = filesystem(job.folder)
    private = ip_address(ray.util.get_node_ip_address()).is_loopback
    with tempfile.TemporaryDirectory() as scratch, _progress(job), _interruptible():
        trainer = TorchTrainer(
            partial(_work, job, placement.cpus),
            torch_config=_LoopbackConfig(folder=scratch) if private else TorchConfig(),
            scaling_config=train.ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.gpu,
                resources_per_worker={"CPU": placement.cpus, "GPU": int(placement.gpu)},
            ),
            run_config=train.RunConfig(
                name=f"ray-{uuid4().hex}",
                storage_path=path,
                storage_filesystem=files,
                failure_config=train.FailureConfig(max_failures=RESTARTS_AFTER_A_CRASH),
            ),
        )
        try:
            trainer.fit()
        except train.TrainingFailedError as error:
            raise _plain(error) from None


def _work(job: Job, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    is_first, told_at = train.get_context().get_world_rank() == 0, 0.0

    def tell(before: int, steps: int) -> None:
        nonlocal told_at
        if is_first and time.monotonic() - told_at > _PROGRESS_EVERY_S:
            write_file(f"{job.folder}/steps", str(before + steps).encode())
            told_at = time.monotonic()

    for fold in range(job.n_folds):
        on_step = partial(tell, job.steps_before(fold))
        train_fold(job, fold, device=get_device(), threads=threads, on_step=on_step)


def _plain(error: Exception) -> Exception:
    causes = list(getattr(error, "worker_failures", {}).values()) or [error]
    ours = [cause for cause in causes if isinstance(cause, EigenslideError | OSError)]
    if ours:
        return ours[0]
    return JobError(
        f"fine-tuning stopped {RESTARTS_AFTER_A_CRASH + 1} times: "
        f"{str(causes[0]).strip().splitlines()[-1]}. A rerun resumes; if memory ran out, lower "
        "--batch-size or --blocks"
    )


@dataclass
class _LoopbackConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


class _LoopbackBackend(Backend):
    """Workers on one machine meet through a file, as torch's server listens on every interface."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        meeting = f"file://{backend_config.folder}/{uuid4().hex}"
        count = len(worker_group)
        ray.get(
            [worker_group.execute_single_async(r, _join, meeting, r, count) for r in range(count)]
        )


def _join(meeting: str, rank: int, count: int) -> None:
    loopback = socket.if_indextoname(1)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if count > 1:
        backend = "nccl" if ray.get_gpu_ids() else "gloo"
        torch.distributed.init_process_group(backend, meeting, rank=rank, world_size=count)


@contextmanager
def _progress(job: Job) -> Iterator[None]:
    stop, total = threading.Event(), job.steps_before(job.n_folds)
    with track("Fine-tuning", total=total, unit="steps") as meter:

        def follow() -> None:
            shown = 0
            while not stop.wait(_PROGRESS_EVERY_S):
                with suppress(OSError, EigenslideError):
                    if (done := int(read_file(f"{job.folder}/steps") or 0)) != shown:
                        meter.advance(done - shown)
                        shown = done

        threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            stop.set()


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train answers Ctrl-C by exiting as if it had succeeded, and keeps the signal for good."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
