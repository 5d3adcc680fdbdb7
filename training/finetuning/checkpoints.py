"""A fold's state in one file, which is replaced whole and holds only tensors and numbers."""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from eigenslide.store.locations import read_file, write_file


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
    except (EOFError, OSError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError):
        return Checkpoint()
