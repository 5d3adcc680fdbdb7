"""How a network sees a bag, and gated attention (Ilse, Tomczak and Welling, 2018)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from eigenslide.core.arrays import Array
from eigenslide.training.tasks.base import Task

_MAX_PADDING, _MAX_PADDED_ROWS = 4, 512


class Blocks[T](Protocol):
    """A bag in pieces that each fit in memory. It can be walked over more than once."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T]: ...


def each[T, U](step: Callable[[T], U], blocks: Blocks[T]) -> Blocks[U]:
    """Apply `step` to every block. A lone result is kept; several are recomputed on each walk."""
    return [step(block) for block in blocks] if len(blocks) == 1 else _Lazy(step, blocks)


def joined(pieces: Iterable[Tensor]) -> Tensor:
    """Concatenate each block's small result as it comes.

    Kept in a list, the results would splinter the memory that each block frees, and the process
    would grow by a block at every step.
    """
    return reduce(lambda whole, piece: torch.cat([whole, piece]), pieces)


@dataclass(frozen=True)
class _Lazy[T, U]:
    step: Callable[[T], U]
    blocks: Blocks[T]

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[U]:
        return map(self.step, self.blocks)


class Network(nn.Module, ABC):
    """Maps blocks of (rows, D) to the bag's outputs."""

    @abstractmethod
    def forward(self, bag: Blocks[Tensor]) -> Tensor:
        """The outputs, (n_outputs,)."""

    @abstractmethod
    def evidence(self, bag: Blocks[Tensor], contrast: Tensor) -> Tensor:
        """How far each row raises `outputs @ contrast`, (rows,)."""

    def explain(self, bag: Blocks[Tensor], contrast: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the evidence."""
        return self.forward(bag), self.evidence(bag, contrast)

    def loss(self, bags: Sequence[Tensor], task: Task, targets: Array, weights: Array) -> Tensor:
        """Of one step's patients, each in a single block."""
        return task_loss(task, self.outputs(bags), targets, weights)

    def outputs(self, bags: Sequence[Tensor]) -> Tensor:
        """(bags, n_outputs)."""
        return torch.stack([self.forward([rows]) for rows in bags])


def task_loss(task: Task, outputs: Tensor, targets: Array, weights: Array) -> Tensor:
    """The task's loss, with the gradient that the task works out for it."""
    outputs = outputs.float()
    value, gradient = task.loss(outputs.detach().cpu().numpy().astype(float), targets, weights)
    return ((outputs - outputs.detach()) * outputs.new_tensor(gradient)).sum() + value


Attended = Blocks[tuple[Tensor, Tensor]]
"""For each block, attention logits (rows, heads) and the values they weigh (rows, hidden)."""


def pool(attended: Attended) -> Tensor:
    """Each head's mean of the values, (heads, hidden), under a softmax over the whole bag.

    A lone block may have a leading axis of bags.
    """
    if len(attended) == 1:
        ((logits, values),) = attended
        return logits.mT.softmax(-1, dtype=torch.float32) @ values
    pieces = joined(
        torch.column_stack([logits.logsumexp(0), pool([(logits, values)])])[None]
        for logits, values in attended
    )
    masses, means = pieces.tensor_split([1], dim=2)
    return (masses.softmax(0) * means).sum(0)


def shares(attended: Attended, slopes: Tensor, offset: Tensor) -> Tensor:
    """Split `(pool(attended) * slopes).sum() + offset` into a number a row, with that mean."""
    rows = joined(torch.hstack([logits, values @ slopes.T]) for logits, values in attended)
    logits, votes = rows.chunk(2, dim=1)
    return (logits.softmax(0) * (votes + offset / len(slopes))).sum(1) * len(logits)


class GatedAttention(Network):
    """A ReLU embedding, tanh ⊙ sigmoid attention, and a linear classifier on the pooled heads."""

    def __init__(self, width: int, n_outputs: int, *, hidden: int, gate: int, heads: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(width, hidden)
        self.gates = nn.Linear(hidden, 2 * gate)
        # No bias: a softmax ignores it.
        self.attention = nn.Linear(gate, heads, bias=False)
        self.classifier = nn.Linear(heads * hidden, n_outputs)

    def embed(self, rows: Tensor) -> Tensor:
        return torch.relu_(self.embedding(rows))

    def attend(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        values = self.embed(rows)
        content, gate = self.gates(values).chunk(2, dim=-1)
        return self.attention(content.tanh() * gate.sigmoid()), values

    def classify(self, attended: Attended) -> Tensor:
        outputs: Tensor = self.classifier(pool(attended).flatten(-2))
        return outputs

    def forward(self, bag: Blocks[Tensor]) -> Tensor:
        return self.classify(each(self.attend, bag))

    def outputs(self, bags: Sequence[Tensor]) -> Tensor:
        """Small bags of like sizes go through together, padded with rows that get no attention."""
        sizes = [len(rows) for rows in bags]
        if len(bags) == 1 or max(sizes) > min(_MAX_PADDED_ROWS, _MAX_PADDING * np.mean(sizes)):
            return super().outputs(bags)
        padded = nn.utils.rnn.pad_sequence([rows.to(bags[0].dtype) for rows in bags], True)
        padding = torch.arange(max(sizes)) >= torch.tensor(sizes)[:, None]
        logits, values = self.attend(padded)
        absent = self.embedded_padding(padding.to(logits.device))[..., None]
        return self.classify([(logits.masked_fill(absent, -torch.inf), values)])

    def embedded_padding(self, padding: Tensor) -> Tensor:
        """Which of the rows that `embed` gives are padding, (bags, rows)."""
        return padding

    def evidence(self, bag: Blocks[Tensor], contrast: Tensor) -> Tensor:
        return self.split(each(self.attend, bag), contrast)

    def explain(self, bag: Blocks[Tensor], contrast: Tensor) -> tuple[Tensor, Tensor]:
        attended = each(self.attend, bag)
        return self.classify(attended), self.split(attended, contrast)

    def split(self, attended: Attended, contrast: Tensor) -> Tensor:
        slopes = (contrast @ self.classifier.weight).view(self.attention.out_features, -1)
        return shares(attended, slopes, contrast @ self.classifier.bias)
