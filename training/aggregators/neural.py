"""An aggregator that is a network: fitting it, predicting and saving."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from eigenslide.core.arrays import Array
from eigenslide.training.aggregators.base import Aggregator, Bags
from eigenslide.training.aggregators.fitting import (
    Fitting,
    RandomStream,
    TrainingSettings,
    in_step_precision,
)
from eigenslide.training.aggregators.network import Blocks, Network

SMALL_BAG_ROWS = 128
_MIN_STEPS_PER_EPOCH = 12
_BAGS_TO_JUDGE_SIZE_BY = 16
_S_PER_WEIGHT_AND_ROW, _S_PER_STEP, _S_PER_BAG = 1e-10, 1e-3, 1e-4


class NeuralAggregator[S: TrainingSettings](Aggregator[S]):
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
    def all_rows(self, summary: Array) -> Blocks[Tensor]:
        """The network's input for a prediction."""

    def training_rows(self, summary: Array, rng: np.random.Generator) -> Tensor:
        """The network's input for one step."""
        (rows,) = self.all_rows(summary)
        return in_step_precision(rows, self.settings.precision)

    @abstractmethod
    def rows_per_bag(self, tiles: float) -> float:
        """How many rows a step takes from a bag of this many tiles."""

    def fit_seconds(self, patients: int, tiles: float, draws: int) -> float:
        try:
            with torch.device("meta"):
                weights = sum(each.numel() for each in self.build().parameters())
        except Exception:
            # If it can't be built at all, its fits will say so.
            return np.inf
        rows = self.rows_per_bag(tiles)
        each = _S_PER_BAG + _S_PER_STEP / self._step_size(patients, rows)
        return self.settings.epochs * patients * (each + rows * weights * _S_PER_WEIGHT_AND_ROW)

    def _step_size(self, patients: int, rows: float) -> int:
        """Small bags share a step, as long as an epoch keeps enough steps to learn from."""
        wanted = self.settings.patients_per_step if rows < SMALL_BAG_ROWS else 1
        return max(self.task.patients_per_step, min(wanted, patients // _MIN_STEPS_PER_EPOCH))

    def fit(self, bags: Bags, labels: Array, *, seed: int, device: str = "cpu") -> None:
        fitting = self.start_fit(bags, labels, seed=seed, device=device)
        self._train(fitting, bags, lambda summary: self.training_rows(summary, self._rng))

    def start_fit(self, bags: Bags, labels: Array, *, seed: int, device: str = "cpu") -> Fitting:
        """A new network, yet to be shown its patients."""
        self.device, self._rng = torch.device(device), np.random.default_rng(seed)
        self.centre, self.scale = map(self.tensor, self.scaling(bags, self._rng))
        self._random = RandomStream(seed, self.device)
        with self._random:
            self.network = self.build().to(self.device)
        rows = self._typical_rows(bags) if self.settings.patients_per_step > 1 else 0
        return self._fitting(labels, self.settings, rows)

    def _typical_rows(self, bags: Bags) -> float:
        judged = range(0, len(bags), 1 + len(bags) // _BAGS_TO_JUDGE_SIZE_BY)
        return self.rows_per_bag(float(np.median([len(bags[row][0]) for row in judged])))

    def _fitting(self, labels: Array, settings: TrainingSettings, rows: float) -> Fitting:
        size, betas, random = self._step_size(len(labels), rows), self.betas, self._random
        return Fitting(
            self.network, self.task, labels, settings, step_size=size, betas=betas, random=random
        )

    def _train(self, fitting: Fitting, bags: Bags, rows_of: Callable[[Array], Tensor]) -> None:
        """A patient with several summaries shows the next one each epoch."""
        # Without a start of its own for each patient, an epoch could be all small sub-bags.
        turns = self._rng.integers(1 << 30, size=len(bags))
        while not fitting.finished:
            for patient in self._rng.permutation(len(bags)).tolist():
                summaries = bags[patient]
                summary = summaries[int(turns[patient]) % len(summaries)]
                fitting.show(patient, partial(rows_of, summary))
            fitting.end_epoch()
            turns += 1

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
        with RandomStream(0, self.device):
            self.network = self.build().eval()
        self.network.load_state_dict(tensors)

    def tensor(self, array: Array) -> Tensor:
        """A private fp32 copy on the device. It travels at the width it came in."""
        shared = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        return shared.to(self.device).to(torch.float32, copy=True)

    def standardise(self, rows: Tensor) -> Tensor:
        """In place, by the training patients' mean and deviation."""
        return rows.sub_(self.centre).div_(self.scale)

    @torch.no_grad()
    def explain_rows(self, bag: Blocks[Tensor], class_index: int) -> tuple[Array, Array]:
        """The scores, and the network's evidence for each row of `bag`."""
        contrast = self.tensor(self.task.contrast(class_index))
        outputs, evidence = self.network.explain(bag, contrast)
        return self.task.scores(outputs.cpu().numpy()), evidence.cpu().numpy()
