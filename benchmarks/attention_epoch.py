"""One epoch of `abmil` against a plain fp32 PyTorch loop over the same network and synthetic bags.

The plain loop gets its bags already standardised, in fp32 and on the device. eigenslide starts
from the stored fp16 vectors, and its time includes building the network and the standardisation.
By default it estimates each step's gradient from a sample of the tiles; the last row doesn't.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from eigenslide.training.aggregators.abmil import Abmil, AttentionSettings
from eigenslide.training.aggregators.fitting import has_native_bf16
from eigenslide.training.aggregators.neural import SMALL_BAG_ROWS
from eigenslide.training.tasks.classification import Classification

TILES, WIDTH = 4000, 1024


class PlainAttention(nn.Module):
    def __init__(self, hidden: int, gate: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(WIDTH, hidden), nn.ReLU())
        self.content = nn.Sequential(nn.Linear(hidden, gate), nn.Tanh())
        self.gate = nn.Sequential(nn.Linear(hidden, gate), nn.Sigmoid())
        self.attention = nn.Linear(gate, 1)
        self.classifier = nn.Linear(hidden, 1)

    def forward(self, tiles: Tensor) -> Tensor:
        values = self.embedding(tiles)
        weights = self.attention(self.content(values) * self.gate(values)).softmax(0)
        return self.classifier(weights.T @ values)[0]


def plain_fit(bags: list[Tensor], labels: Tensor, settings: AttentionSettings) -> None:
    network = PlainAttention(settings.hidden, settings.gate).to(labels.device)
    optimiser = torch.optim.Adam(
        network.parameters(), lr=settings.learning_rate, weight_decay=settings.weight_decay
    )
    for _ in range(settings.epochs):
        for tiles, label in zip(bags, labels, strict=True):
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(network(tiles), label[None]).backward()
            optimiser.step()


def seconds(fit: Callable[[], None]) -> float:
    start = time.perf_counter()
    fit()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["small", "large"], default="small")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    n_bags = 6 if arguments.size == "small" else 40
    device = torch.device(arguments.device)

    rng = np.random.default_rng(0)
    stored = [
        rng.standard_normal((TILES, WIDTH), np.float32).astype(np.float16) for _ in range(n_bags)
    ]
    labels = np.arange(n_bags) % 2
    ready = [torch.from_numpy(bag).to(device, torch.float32) for bag in stored]
    targets = torch.from_numpy(labels).to(device, torch.float32)
    settings = AttentionSettings(epochs=3, tolerance=0, hidden=256, gate=128, tiles_per_step=TILES)
    task = Classification(classes=("0", "1"))

    def our_fit(settings: AttentionSettings) -> None:
        """As a search drives it."""
        model = Abmil(settings, width=WIDTH, task=task)
        samples = [[bag[:SMALL_BAG_ROWS]] for bag in stored]
        fitting = model.start_fit(samples, labels, seed=0, device=arguments.device)
        while not fitting.finished:
            for patient, bag in enumerate(stored):
                fitting.show(patient, partial(model.sampled_rows, bag))
            fitting.end_epoch()

    fits = {
        "plain fp32": lambda: plain_fit(ready, targets, settings),
        "eigenslide": lambda: our_fit(settings),
        "exact gradient": lambda: our_fit(replace(settings, gradient_tiles=TILES)),
    }

    rounds = [[seconds(fit) / settings.epochs for fit in fits.values()] for _ in range(3)]
    best = np.min(rounds, axis=0)
    precision = "bf16" if has_native_bf16(device) else "fp32 (no native bf16)"
    print(f"{n_bags} bags of {TILES:,} × {WIDTH:,} on {device}, {torch.get_num_threads()} threads")
    print(f"eigenslide trains in {precision}; best of {len(rounds)} rounds")
    for name, taken in zip(fits, best, strict=True):
        print(f"{name:<16}{taken:7.2f} s an epoch{best[0] / taken:7.2f}×")


if __name__ == "__main__":
    main()
