"""What the training loop needs from a network, and how a network sees a bag."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from eigenslide.training.aggregators.objective import CrossEntropy

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)


class Blocks(Protocol[T_co]):
    """A bag in pieces that each fit in memory. It can be walked over more than once."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T_co]: ...


def each(step: Callable[[T], U], blocks: Blocks[T]) -> Blocks[U]:
    """Apply `step` to every block. A lone result is kept; several are recomputed on each walk."""
    return [step(block) for block in blocks] if len(blocks) == 1 else _Lazy(step, blocks)


def joined(pieces: Iterable[Tensor]) -> Tensor:
    """Concatenate each block's small result as it comes.

    Kept in a list, the results would splinter the memory that each block frees, and the process
    would grow by a block at every step.
    """
    return reduce(lambda whole, piece: torch.cat([whole, piece]), pieces)


@dataclass(frozen=True)
class _Lazy(Generic[T, U]):
    step: Callable[[T], U]
    blocks: Blocks[T]

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[U]:
        return map(self.step, self.blocks)


class Network(nn.Module, ABC):
    """Maps blocks of (rows, D) to the bag's outputs. A training step has a single block."""

    @abstractmethod
    def forward(self, bag: Blocks[Tensor]) -> Tensor:
        """The outputs, (n_outputs,)."""

    @abstractmethod
    def evidence(self, bag: Blocks[Tensor], contrast: Tensor) -> Tensor:
        """How far each row raises `outputs @ contrast`, (rows,)."""

    def explain(self, bag: Blocks[Tensor], contrast: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the evidence."""
        return self.forward(bag), self.evidence(bag, contrast)

    def loss(self, bag: Blocks[Tensor], label: int, criterion: CrossEntropy) -> Tensor:
        return criterion(self.forward(bag), label)
