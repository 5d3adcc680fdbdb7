"""A backbone whose last blocks can be trained, under a linear head, and its checkpoints."""

import io
import pickle
import re
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from timm.models import group_parameters
from torch import Tensor, nn

from eigenslide.core.locations import read_file, write_file
from eigenslide.pipelines.encoders.network import TileNetwork


class TileClassifier(nn.Module):
    """Takes uint8 (n, side, side, 3) and gives logits. An unpooled map is averaged first."""

    def __init__(self, network: TileNetwork, *, input_px: int, blocks: int, n_classes: int) -> None:
        super().__init__()
        self.network = network
        parameters, used = dict(network.backbone.named_parameters()), _used(network, input_px)
        for name in _last_blocks(network.backbone, used, blocks):
            parameters[name].requires_grad_(True)
        self.head = nn.Linear(_channels(network, input_px), n_classes)
        # A random head's first gradients would only damage the pretrained weights.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, pixels: Tensor) -> Any:
        return self.head(self.network(pixels).unflatten(1, (-1, self.head.in_features)).mean(1))

    def train(self, mode: bool = True) -> Self:
        """Frozen layers stay in evaluation mode, which keeps their BatchNorm statistics."""
        super().train(mode)
        for module in filter(_is_frozen, self.network.modules()):
            module.eval()
        return self

    def learned(self) -> dict[str, Tensor]:
        """The part of the state that training changes."""
        changing = {name for name, p in self.named_parameters() if p.requires_grad}
        for name, module in self.named_modules():
            if hasattr(module, "running_mean") and not _is_frozen(module):
                changing |= {own for own, _ in module.named_buffers(name, recurse=False)}
        state = self.state_dict().items()
        return {k: v.to("cpu", copy=True).contiguous() for k, v in state if k in changing}


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _used(network: TileNetwork, input_px: int) -> set[str]:
    """The weights that the vector depends on, which a cut or another pooling makes fewer."""
    names, parameters = zip(*network.backbone.named_parameters(), strict=True)
    network.requires_grad_(True)
    with torch.enable_grad():
        output = network(_blank_tile(input_px)).sum()
        gradients = torch.autograd.grad(output, parameters, allow_unused=True)
    network.requires_grad_(False)
    return {name for name, gradient in zip(names, gradients, strict=True) if gradient is not None}


def _last_blocks(backbone: Any, used: set[str], count: int) -> list[str]:
    """The weights of the last `count` of timm's blocks, and of the layers that follow them."""
    if not count:
        return []
    matcher = backbone.group_matcher(coarse=False)
    groups = [g for g in group_parameters(backbone, matcher).values() if used.intersection(g)]
    # A pattern with a capture numbers blocks. The others match the stem or the closing layers.
    rules = [[(r, None)] if isinstance(r, str) else r for r in matcher.values() if r is not None]
    numbered = [p for rule in rules for text, _ in rule if (p := re.compile(text)).groups]
    starts = [i for i, g in enumerate(groups) if any(p.match(n) for p in numbered for n in g)]
    starts = starts or list(range(len(groups)))
    first = starts[-count] if count <= len(starts) else 0
    return [name for group in groups[first:] for name in group if name in used]


def _channels(network: TileNetwork, input_px: int) -> int:
    pooling = network.pooling
    network.pooling = "mean" if pooling == "none" else pooling
    with torch.no_grad():
        channels = int(network(_blank_tile(input_px)).shape[1])
    network.pooling = pooling
    return channels


def _blank_tile(side_px: int) -> Tensor:
    return torch.zeros(1, side_px, side_px, 3, dtype=torch.uint8)


@dataclass
class Checkpoint:
    step: int = 0
    accuracies: list[float] = field(default_factory=list)
    """Balanced tile accuracy on the validation patients after each epoch, if there are any."""
    kept_epoch: int = 0
    kept: dict[str, Tensor] = field(default_factory=dict)
    resumable: dict[str, Any] = field(default_factory=dict)
    """The latest weights and the optimiser's state. Empty once the fold is finished."""


def save_checkpoint(checkpoint: Checkpoint, folder: str, fold: int) -> None:
    content = io.BytesIO()
    torch.save(vars(checkpoint), content)
    write_file(f"{folder}/fold-{fold}.pt", content.getvalue())


def load_checkpoint(folder: str, fold: int) -> Checkpoint:
    """A fold without a readable checkpoint starts afresh."""
    content = read_file(f"{folder}/fold-{fold}.pt") or b""
    try:
        return Checkpoint(**torch.load(io.BytesIO(content), "cpu", weights_only=True))
    except EOFError, OSError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError:
        return Checkpoint()
