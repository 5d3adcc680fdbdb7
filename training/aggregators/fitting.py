"""Fitting a network one patient at a time, so that several fits can share each read of a bag."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY
from functools import cache
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.optim.adam import adam

from eigenslide.core.arrays import Array
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.network import Network
from eigenslide.training.tasks.base import Task

Precision = Literal["auto", "fp32"]

# With fewer rows, casting the weights costs about what the faster products save.
_MIN_BF16_ROWS = 32
# A bf16 kernel is compiled for each new shape, which outlasts the product of a small bag.
_MIN_BF16_VALUES = 2**16

Fraction = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Units = Annotated[int, Field(ge=1, le=8192)]


def in_step_precision(rows: Tensor, precision: Precision) -> Tensor:
    """A bag's rows, in the type in which to train on them."""
    is_large = len(rows) >= _MIN_BF16_ROWS and rows.numel() >= _MIN_BF16_VALUES
    mixed = precision == "auto" and is_large and has_native_bf16(rows.device)
    return rows.to(torch.bfloat16) if mixed else rows


@cache
def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Adam's moments for an idle unit decay into denormals, which many processors are slow on."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class RandomStream:
    """One fit's own random numbers in torch, which neither other fits nor the caller disturb."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            index = torch.cuda.current_device()
            self._generators.append(torch.cuda.default_generators[index])
        self._states = [
            torch.Generator(each.device).manual_seed(seed).get_state() for each in self._generators
        ]

    def _swap(self, *_: object) -> None:
        for place, generator in enumerate(self._generators):
            state, self._states[place] = self._states[place], generator.get_state()
            generator.set_state(state)

    __enter__ = __exit__ = _swap


@settings
class TrainingSettings:
    _: KW_ONLY
    epochs: PositiveInt = 20
    tolerance: Fraction = 0.02
    """Stop once an epoch lowers the loss by less than this share of chance's. 0 never does."""
    patients_per_step: Units = 32
    """The most patients in a step, if their bags are small."""
    learning_rate: Rate = 5e-4
    weight_decay: NonNegativeFloat = 1e-4
    """The L2 penalty, added to the gradient."""
    smoothing: Fraction = 0.0
    """Label smoothing, α."""
    precision: Precision = "auto"
    """`auto` trains in bf16 where the hardware has it. Prediction is always fp32."""


class Fitting:
    """A network's training in progress. Show it each patient once, end the epoch, and repeat."""

    def __init__(
        self,
        network: Network,
        task: Task,
        labels: Array,
        settings: TrainingSettings,
        *,
        step_size: int,
        betas: tuple[float, float],
        random: RandomStream,
    ) -> None:
        self._network, self._task, self._settings = network, task, settings
        self._size, self._random = step_size, random
        # Fewer, steadier steps can be longer (Malladi et al. 2022).
        rate = min(1, settings.learning_rate * step_size**0.5)
        self._optimiser = _Adam(list(network.parameters()), rate, settings.weight_decay, betas)
        self._targets = task.loss_targets(np.asarray(labels), smoothing=settings.smoothing)
        self._weights = task.weights(np.asarray(labels)) / step_size
        self._waiting: dict[int, Callable[[], Tensor]] = {}
        steps = (slice(at, at + step_size) for at in range(0, len(labels), step_size))
        zeros = np.zeros((len(labels), task.n_outputs))
        chance = sum(task.loss(zeros[s], self._targets[s], self._weights[s])[0] for s in steps)
        self._losses = [chance, 0.0]
        """That of a network that knows nothing, and then each epoch's."""
        self.finished = False

    def show(self, patient: int, rows: Callable[[], Tensor]) -> None:
        """The rows are made when their step comes, as they take more room than stored tiles."""
        if not self._network.training:
            self._network.train()
        self._waiting[patient] = rows
        if len(self._waiting) == self._size:
            self._step()

    def end_epoch(self) -> None:
        if self._waiting:
            self._step()
        self.finished = len(self._losses) > self._settings.epochs or self._has_converged()
        self._losses.append(0)
        self._network.eval()

    def _has_converged(self) -> bool:
        """A loss that has yet to halve may be on the plateau before a rare pattern is found."""
        chance, (before, last) = self._losses[0], self._losses[-2:]
        tolerance = self._settings.tolerance
        return bool(tolerance and last < chance / 2 and before - last < tolerance * chance)

    def _step(self) -> None:
        """It runs in mixed precision when its rows are bf16."""
        patients, rows = list(self._waiting), [make() for make in self._waiting.values()]
        self._waiting.clear()
        mixed = any(each.dtype == torch.bfloat16 for each in rows)
        with self._random, torch.enable_grad(), denormals_flushed():
            with torch.autocast(rows[0].device.type, torch.bfloat16, enabled=mixed):
                loss = self._network.loss(
                    rows, self._task, self._targets[patients], self._weights[patients]
                )
            self._optimiser.step(loss)
        self._losses[-1] += loss.item()


class _Adam:
    """Torch's fused Adam without `torch.optim.Adam`, whose overhead rivals a small bag's step."""

    def __init__(
        self, parameters: list[Tensor], rate: float, decay: float, betas: tuple[float, float]
    ) -> None:
        self._parameters, self._rate, self._decay, self._betas = parameters, rate, decay, betas
        self._means = [torch.zeros_like(parameter) for parameter in parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in parameters]
        self._steps = [parameter.new_zeros(()) for parameter in parameters]

    def step(self, loss: Tensor) -> None:
        # The fused kernel reads memory in order, whatever a gradient's strides.
        gradients = [g.contiguous() for g in torch.autograd.grad(loss, self._parameters)]
        with torch.no_grad():
            adam(
                self._parameters,
                gradients,
                self._means,
                self._squares,
                [],
                self._steps,
                fused=True,
                amsgrad=False,
                beta1=self._betas[0],
                beta2=self._betas[1],
                lr=self._rate,
                weight_decay=self._decay,
                eps=1e-8,
                maximize=False,
            )
