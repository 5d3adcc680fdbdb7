"""Predicting a class."""

import torch
from torch import Tensor

from eigenslide.training.aggregators.base import Labels
from eigenslide.training.aggregators.pooling import class_weights


class Classification:
    """One logit for two classes, as in the papers, or one a class for more."""

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes
        self.n_outputs = 1 if n_classes == 2 else n_classes

    def probabilities(self, outputs: Tensor) -> Tensor:
        # Double precision keeps confident patients apart, where fp32 would tie them at 1.
        outputs = outputs.double()
        if self.n_classes == 2:
            return torch.cat([-outputs, outputs]).sigmoid()
        return outputs.softmax(0)

    def contrast(self, class_index: int) -> Tensor:
        """The weights on the outputs that favour one class over the others."""
        if self.n_classes == 2:
            return torch.tensor([1.0 if class_index else -1.0])
        return torch.eye(self.n_classes)[class_index] - 1 / self.n_classes


class CrossEntropy:
    """Cross-entropy with inverse-frequency class weights and targets y(1 − α) + α / classes."""

    def __init__(self, labels: Labels, n_classes: int, *, smoothing: float, device: str) -> None:
        self.weights: list[float] = class_weights(labels, n_classes).tolist()
        targets = torch.eye(n_classes, device=device) * (1 - smoothing) + smoothing / n_classes
        self._targets = (
            (targets * torch.tensor(self.weights, device=device)[:, None]).neg().unbind()
        )
        self._to_logits = torch.tensor([-0.5, 0.5] if n_classes == 2 else [1.0], device=device)

    def __call__(self, outputs: Tensor, label: int) -> Tensor:
        return ((outputs * self._to_logits).log_softmax(0) * self._targets[label]).sum()
