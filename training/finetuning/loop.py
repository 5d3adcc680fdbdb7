"""Training one fold's tile classifier, alone or as one rank of a process group.

The tiles, their augmentation and the dropout of a step follow from the seed and the step's number,
so a resumed run gives the weights of one that was never stopped.
"""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.training.aggregators.fitting import denormals_flushed, has_native_bf16
from eigenslide.training.finetuning.batches import batches
from eigenslide.training.finetuning.classifier import Checkpoint, load_checkpoint, save_checkpoint
from eigenslide.training.finetuning.job import Job

CHECKPOINT_EVERY_S = 120


def train_fold(
    job: Job, fold: int, *, device: torch.device, threads: int, on_step: Callable[[int], object]
) -> None:
    """Bring a fold's checkpoint to its last step. `on_step` is told how many are done."""
    state = load_checkpoint(job.folder, fold)
    if state.step < job.config.epochs * job.steps_per_epoch(fold):
        with denormals_flushed():
            _Trainer(job, fold, state, device, threads).run(on_step)


class _Trainer:
    def __init__(
        self, job: Job, fold: int, state: Checkpoint, device: torch.device, threads: int
    ) -> None:
        self._job, self._fold, self._state = job, fold, state
        self._device, self._threads = device, threads
        grouped = distributed.is_initialized()
        self._rank = distributed.get_rank() if grouped else 0
        self._ranks = distributed.get_world_size() if grouped else 1
        self._dtype = _dtype(job, device)
        self._model = job.classifier()
        self._model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        trainable = [p for p in self._model.parameters() if p.requires_grad]
        self._optimiser = torch.optim.Adam(trainable, job.config.learning_rate, fused=True)
        self._scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)
        if saved := state.resumable:
            self._model.load_state_dict(saved["weights"], strict=False)
            self._optimiser.load_state_dict(saved["optimiser"])
            if saved["scaler"]:
                self._scaler.load_state_dict(saved["scaler"])
        self._parallel: nn.Module = self._model
        if self._ranks > 1:
            self._parallel = DistributedDataParallel(self._model, gradient_as_bucket_view=True)

    def run(self, on_step: Callable[[int], object]) -> None:
        state, steps = self._state, self._job.steps_per_epoch(self._fold)
        for epoch in range(state.step // steps, self._job.config.epochs):
            self._parallel.train()
            saved_at = time.monotonic()
            for pixels, labels in self._epoch(epoch, first_step=state.step % steps):
                self._step(pixels, labels)
                state.step += 1
                on_step(state.step)
                if state.step % steps and time.monotonic() - saved_at > CHECKPOINT_EVERY_S:
                    self._save(finished=False)
                    saved_at = time.monotonic()
            self._keep_if_best(epoch + 1)
            self._save(finished=epoch + 1 == self._job.config.epochs)

    def _epoch(self, epoch: int, *, first_step: int) -> Iterator[tuple[Tensor, Tensor]]:
        job, config = self._job, self._job.config
        rng = np.random.default_rng([config.seed, self._fold, epoch])
        shape = job.steps_per_epoch(self._fold), self._ranks, config.batch_size // self._ranks
        offered = job.pool.some_tiles(
            job.training[self._fold], max_each=config.tiles_per_patient, rng=rng
        )
        tiles = job.pool.balanced(offered, count=int(np.prod(shape)), rng=rng)
        seeds = rng.integers(2**62, size=len(tiles))
        tiles, seeds = (each.reshape(shape)[first_step:, self._rank] for each in (tiles, seeds))
        for own, batch in zip(seeds, self._batches(tiles.ravel(), seeds.ravel()), strict=True):
            torch.manual_seed(own[0])
            yield batch

    def _batches(self, tiles: Array, seeds: Array | None) -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, labels in batches(
            self._job.pool,
            tiles,
            size=self._job.config.batch_size // self._ranks,
            side_px=self._job.backbone.input_px,
            threads=self._threads,
            seeds=seeds,
        ):
            yield self._on_device(pixels), self._on_device(labels)

    def _on_device(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _autocast(self) -> torch.autocast:
        mixed = self._dtype != torch.float32
        return torch.autocast(self._device.type, self._dtype if mixed else None, mixed)

    def _step(self, pixels: Tensor, labels: Tensor) -> None:
        with self._autocast():
            loss = functional.cross_entropy(self._parallel(pixels), labels)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()

    def _keep_if_best(self, epoch: int) -> None:
        state, weights = self._state, self._model.learned()
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise InputError(f"training diverged in epoch {epoch}; lower --learning-rate")
        if self._job.validation[self._fold].any():
            state.accuracies.append(self._balanced_accuracy())
        if not state.accuracies or state.accuracies[-1] == max(state.accuracies):
            state.kept_epoch, state.kept = epoch, weights

    @torch.no_grad()
    def _balanced_accuracy(self) -> float:
        job = self._job
        tiles = job.pool.some_tiles(
            job.validation[self._fold],
            max_each=job.config.tiles_per_patient,
            rng=np.random.default_rng(job.config.seed),
        )
        self._model.eval()
        counts = torch.zeros(job.n_classes, 2, dtype=torch.int64, device=self._device)
        for pixels, labels in self._batches(np.array_split(tiles, self._ranks)[self._rank], None):
            with self._autocast():
                right = self._model(pixels).argmax(dim=1) == labels
            counts.index_put_((labels, right.long()), torch.ones_like(labels), accumulate=True)
        if self._ranks > 1:
            distributed.all_reduce(counts)
        return float((counts[:, 1] / counts.sum(dim=1)).nanmean())

    def _save(self, *, finished: bool) -> None:
        if self._rank:
            return
        self._state.resumable = {}
        if not finished:
            self._state.resumable = {
                "weights": self._model.learned(),
                "optimiser": self._optimiser.state_dict(),
                "scaler": self._scaler.state_dict(),
            }
        save_checkpoint(self._state, self._job.folder, self._fold)


def _dtype(job: Job, device: torch.device) -> torch.dtype:
    if job.precision == "auto" and has_native_bf16(device):
        return torch.bfloat16
    return torch.float16 if job.precision == "auto" and device.type == "cuda" else torch.float32
