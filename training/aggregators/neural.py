"""An aggregator that is a network: fitting, predicting and saving, for all of them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from eigenslide.training.aggregators.arithmetic import seeded
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.base import Aggregator, Bags, Labels
from eigenslide.training.aggregators.loop import TrainingSettings, train
from eigenslide.training.aggregators.network import Blocks, Network
from eigenslide.training.aggregators.objective import Classification, CrossEntropy

S = TypeVar("S", bound=TrainingSettings)


class NeuralAggregator(Aggregator[S]):
    """Subclasses give the network, and say how a summary becomes its rows."""

    betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    network: Network

    def __init__(self, settings: S, *, width: int, n_classes: int) -> None:
        super().__init__(settings, width=width, n_classes=n_classes)
        self.task = Classification(n_classes)
        self.device = torch.device("cpu")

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

    def fit(self, bags: Bags, labels: Labels, *, seed: int, device: str = "cpu") -> None:
        self.device = torch.device(device)
        criterion = CrossEntropy(
            labels, self.n_classes, smoothing=self.settings.smoothing, device=device
        )
        rng = np.random.default_rng(seed)
        self.centre, self.scale = map(self.tensor, self.scaling(bags, rng))
        with seeded(seed, self.device):
            self.network = self.build().to(self.device)
            train(
                self.network,
                bags,
                labels,
                rows_of=lambda summary: self.training_rows(summary, rng),
                criterion=criterion,
                settings=self.settings,
                betas=self.betas,
                rng=rng,
            )

    @torch.no_grad()
    def predict(self, summaries: Sequence[Array]) -> Array:
        probabilities = np.empty((len(summaries), self.n_classes))
        for index, row in enumerate(probabilities):
            outputs = self.network(self.all_rows(summaries[index]))
            row[:] = self.task.probabilities(outputs.cpu()).numpy()
        return probabilities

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
        """The class probabilities, and the network's evidence for each row of `bag`."""
        contrast = self.task.contrast(class_index).to(self.device)
        outputs, evidence = self.network.explain(bag, contrast)
        return self.task.probabilities(outputs.cpu()).numpy(), evidence.cpu().numpy()
