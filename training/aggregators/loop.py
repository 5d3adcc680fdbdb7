"""The training loop of every network: one patient a step, for a fixed number of epochs."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.optim.adam import adam

from eigenslide.store.settings import settings
from eigenslide.training.aggregators.arithmetic import Precision, denormals_flushed
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.base import Bags, Labels
from eigenslide.training.aggregators.network import Network
from eigenslide.training.aggregators.objective import CrossEntropy

Fraction = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Units = Annotated[int, Field(ge=1, le=8192)]


@settings
class TrainingSettings:
    _: KW_ONLY
    epochs: PositiveInt = 20
    learning_rate: Rate = 5e-4
    weight_decay: NonNegativeFloat = 1e-4
    """The L2 penalty, added to the gradient."""
    smoothing: Fraction = 0.0
    """Label smoothing, α."""
    precision: Precision = "auto"
    """`auto` trains in bf16 where the hardware has it. Prediction is always fp32."""


def train(
    network: Network,
    bags: Bags,
    labels: Labels,
    *,
    rows_of: Callable[[Array], Tensor],
    criterion: CrossEntropy,
    settings: TrainingSettings,
    betas: tuple[float, float],
    rng: np.random.Generator,
) -> None:
    """Fit `network` in place. A patient with several summaries shows the next one each epoch.

    A step runs in mixed precision when its rows are bf16.
    """
    optimiser = _Adam(list(network.parameters()), settings, betas)
    # Without a start of its own for each patient, an epoch could be all small sub-bags.
    starts = rng.integers(1 << 30, size=len(bags)).tolist()
    network.train()
    with torch.enable_grad(), denormals_flushed():
        for epoch in range(settings.epochs):
            for patient in rng.permutation(len(bags)).tolist():
                summaries = bags[patient]
                rows = rows_of(summaries[(starts[patient] + epoch) % len(summaries)])
                mixed = rows.dtype == torch.bfloat16
                with torch.autocast(rows.device.type, torch.bfloat16, enabled=mixed):
                    loss = network.loss([rows], int(labels[patient]), criterion)
                optimiser.step(loss)
    network.eval()


class _Adam:
    """Torch's fused Adam without `torch.optim.Adam`, whose overhead rivals a small bag's step."""

    def __init__(
        self, parameters: list[Tensor], settings: TrainingSettings, betas: tuple[float, float]
    ) -> None:
        self._parameters = parameters
        self._settings = settings
        self._betas = betas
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
                lr=self._settings.learning_rate,
                weight_decay=self._settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
