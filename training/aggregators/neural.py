"""An aggregator that is a network: its training loop, predicting and saving."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, replace
from functools import cache
from typing import Annotated, ClassVar, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.optim.adam import adam

from eigenslide.core.arrays import Array
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Aggregator, Bags
from eigenslide.training.aggregators.network import Blocks, Network
from eigenslide.training.tasks.base import Task

Precision = Literal["auto", "fp32"]

# With fewer rows, casting the weights costs about what the faster products save.
_MIN_BF16_ROWS = 32

Fraction = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Units = Annotated[int, Field(ge=1, le=8192)]


def step_dtype(precision: Precision, device: torch.device, n_rows: int) -> torch.dtype:
    """The type in which to train on `n_rows` rows."""
    mixed = precision == "auto" and n_rows >= _MIN_BF16_ROWS and has_native_bf16(device)
    return torch.bfloat16 if mixed else torch.float32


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


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's random numbers, and give the caller's back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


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
    labels: Array,
    *,
    task: Task,
    rows_of: Callable[[Array], Tensor],
    settings: TrainingSettings,
    betas: tuple[float, float],
    rng: np.random.Generator,
) -> None:
    """Fit `network` in place. A patient with several summaries shows the next one each epoch.

    A step runs in mixed precision when its rows are bf16.
    """
    parameters: list[Tensor] = list(network.parameters())
    size = task.patients_per_step
    # Fewer, steadier steps can be longer (Malladi et al. 2022).
    faster = replace(settings, learning_rate=min(1, settings.learning_rate * size**0.5))
    optimiser = _Adam(parameters, faster, betas)
    targets = task.loss_targets(labels, smoothing=settings.smoothing)
    weights = task.weights(labels) / size
    # Without a start of its own for each patient, an epoch could be all small sub-bags.
    starts = rng.integers(1 << 30, size=len(bags)).tolist()

    def rows_in(epoch: int, patient: int) -> Tensor:
        summaries = bags[patient]
        return rows_of(summaries[(starts[patient] + epoch) % len(summaries)])

    network.train()
    with torch.enable_grad(), denormals_flushed():
        for epoch in range(settings.epochs):
            order = rng.permutation(len(bags)).tolist()
            own_targets, own_weights = targets[order], weights[order]
            for first in range(0, len(order), size):
                step = slice(first, first + size)
                rows = [rows_in(epoch, patient) for patient in order[step]]
                mixed = any(each.dtype == torch.bfloat16 for each in rows)
                with torch.autocast(rows[0].device.type, torch.bfloat16, enabled=mixed):
                    loss = network.loss(rows, task, own_targets[step], own_weights[step])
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


S = TypeVar("S", bound=TrainingSettings)


class NeuralAggregator(Aggregator[S]):
    """Subclasses give the network, and say how a summary becomes its rows."""

    betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    tasks = None
    network: Network
    device = torch.device("cpu")

    @abstractmethod
    def build(self) -> Network:
        """A new network with `self.task.n_outputs` outputs."""

    @abstractmethod
    def scaling(self, bags: Bags, rng: np.random.Generator) -> tuple[Array, Array]:
        """The centre and scale of each feature, from the training patients."""

    @abstractmethod
    def training_rows(self, summary: Array, rng: np.random.Generator) -> Tensor:
        """The network's input for one step."""

    @abstractmethod
    def all_rows(self, summary: Array) -> Blocks[Tensor]:
        """The network's input for a prediction."""

    def fit(self, bags: Bags, labels: Array, *, seed: int, device: str = "cpu") -> None:
        self.device = torch.device(device)
        rng = np.random.default_rng(seed)
        self.centre, self.scale = map(self.tensor, self.scaling(bags, rng))
        with seeded(seed, self.device):
            self.network = self.build().to(self.device)
            train(
                self.network,
                bags,
                labels,
                rows_of=lambda summary: self.training_rows(summary, rng),
                task=self.task,
                settings=self.settings,
                betas=self.betas,
                rng=rng,
            )

    @torch.no_grad()
    def predict(self, summaries: Sequence[Array]) -> Array:
        outputs = np.empty((len(summaries), self.task.n_outputs))
        for index, row in enumerate(outputs):
            row[:] = self.network(self.all_rows(summaries[index])).cpu().numpy()
        return self.task.scores(outputs)

    @abstractmethod
    def explain(self, summary: Array, view: Array, *, class_index: int) -> tuple[Array, Array]: ...

    def tile_scores(self, features: Array, *, class_index: int = 1) -> Array:
        summary = self.summary.compute(features)
        return self.explain(summary, self.tile_view(features, summary), class_index=class_index)[1]

    def state(self) -> dict[str, Array]:
        tensors = {"centre": self.centre, "scale": self.scale}
        tensors |= self.network.state_dict(prefix="network.")
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def load_state(self, state: Mapping[str, Array]) -> None:
        self.device = torch.device("cpu")
        tensors = {name.removeprefix("network."): self.tensor(a) for name, a in state.items()}
        self.centre, self.scale = tensors.pop("centre"), tensors.pop("scale")
        with seeded(0, self.device):
            self.network = self.build().eval()
        self.network.load_state_dict(tensors)

    def tensor(self, array: Array) -> Tensor:
        """A private fp32 copy on the device. It travels at the width it came in."""
        return torch.from_numpy(np.array(array, order="C")).to(self.device).float()

    def standardise(self, rows: Tensor) -> Tensor:
        """In place, by the training patients' mean and deviation."""
        return rows.sub_(self.centre).div_(self.scale)

    @torch.no_grad()
    def explain_rows(self, bag: Blocks[Tensor], class_index: int) -> tuple[Array, Array]:
        """The scores, and the network's evidence for each row of `bag`."""
        contrast = self.tensor(self.task.contrast(class_index))
        outputs, evidence = self.network.explain(bag, contrast)
        return self.task.scores(outputs.cpu().numpy()), evidence.cpu().numpy()
