"""`tune` against a plain PyTorch loop over CIMIL-CRC's grid of k, α and β, on synthetic bags.

The plain loop uses every core, computes scikit-learn's PCA once a patient at the largest k, and
fits every (k, α, β, fold). It is given its bags in memory. Each `tune` starts from a new workspace,
and its time includes starting Ray, reading the store, the PCA, the bootstrap and MLflow.
"""

import argparse
import csv
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from synthetic_cohort import write_cohort
from torch import Tensor, nn

import eigenslide

SIZES = {"small": (60, 130, 256), "large": (260, 500, 2048)}
EIGENVECTORS = (5, 15, 30, 60, 90, 120)
SMOOTHINGS = (0.0, 0.01, 0.02, 0.03)
BETAS = (1.0, 0.9, 0.8)
FOLDS = 5


class PlainCimil(nn.Module):
    def __init__(self, width: int, hidden: int = 512, gate: int = 128, heads: int = 3) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.content = nn.Sequential(nn.Linear(hidden, gate), nn.Tanh())
        self.gate = nn.Sequential(nn.Linear(hidden, gate), nn.Sigmoid())
        self.attention = nn.Linear(gate, heads)
        self.classifier = nn.Linear(heads * hidden, 1)

    def forward(self, rows: Tensor) -> Tensor:
        values = self.embedding(rows)
        weights = self.attention(self.content(values) * self.gate(values)).softmax(0)
        return self.classifier((weights.T @ values).flatten())[0]


def plain_fit(bags: list[Tensor], labels: np.ndarray, alpha: float, epochs: int) -> nn.Module:
    network = PlainCimil(bags[0].shape[1])
    optimiser = torch.optim.Adam(network.parameters(), lr=1e-4, betas=(0.7, 0.99))
    targets = torch.tensor(labels * (1 - alpha) + alpha / 2, dtype=torch.float32)
    weights = torch.tensor((len(labels) / 2 / np.bincount(labels))[labels], dtype=torch.float32)
    for _ in range(epochs):
        for i in torch.randperm(len(bags)).tolist():
            optimiser.zero_grad()
            logit = network(bags[i])
            nn.functional.binary_cross_entropy_with_logits(logit, targets[i], weights[i]).backward()
            optimiser.step()
    return network


def plain_seconds(root: Path, *, epochs: int, extrapolate: bool) -> float:
    with (root / "patients.csv").open() as file:
        rows = list(csv.DictReader(file))
    features = eigenslide.FeatureStore(root / "store").open("bags")
    bags = [features.bag(row["patient_id"]).features.astype(np.float32) for row in rows]
    labels = np.array([int(row["y"]) for row in rows])
    left = np.array([row["side"] == "left" for row in rows])
    folds = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(labels, labels))
    pairs = list(itertools.product(SMOOTHINGS, BETAS))
    timed = pairs[:1] if extrapolate else pairs
    plain_fit([torch.from_numpy(bag) for bag in bags[:2]], labels[:2], 0, epochs=1)

    start = time.perf_counter()
    vectors = [
        torch.tensor(PCA(max(EIGENVECTORS)).fit(bag).components_).contiguous() for bag in bags
    ]
    pca_s, aurocs = time.perf_counter() - start, {}
    for k, (alpha, beta), (train, held) in itertools.product(EIGENVECTORS, timed, folds):
        network = plain_fit([vectors[i][:k] for i in train], labels[train], alpha, epochs)
        with torch.no_grad():
            image = np.array([network(vectors[i][:k]).sigmoid().item() for i in held])
        auroc = roc_auc_score(labels[held], image * np.where(left[held], 0.1, beta))
        aurocs.setdefault((k, alpha, beta), []).append(auroc)
    fits_s = time.perf_counter() - start - pca_s

    total_s = pca_s + fits_s * len(pairs) / len(timed)
    fits = len(EIGENVECTORS) * FOLDS
    print(
        f"plain loop: {total_s:,.0f} s on {torch.get_num_threads()} threads (PCA {pca_s:.0f} s), "
        f"best AUROC with the prior {max(map(np.mean, aurocs.values())):.3f}"
    )
    if extrapolate:
        print(
            f"  extrapolated: {fits} of its {fits * len(pairs)} fits took {fits_s:,.0f} s. "
            "They cover every k and fold; a fit's cost depends on neither α nor β"
        )
    return total_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--patients", type=int, help="in place of the size's own count")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--extrapolate", action="store_true", help="time the plain loop at one (α, β) only"
    )
    arguments = parser.parse_args()
    patients, tiles, width = SIZES[arguments.size]
    shape = {"patients": arguments.patients or patients, "tiles": tiles, "width": width}
    print(f"synthetic bags: {shape}, {arguments.epochs} epochs")

    with tempfile.TemporaryDirectory() as scratch:
        cohorts = {
            search: write_cohort(Path(scratch, search), **shape) for search in ("grid", "optuna")
        }
        plain_s = plain_seconds(
            Path(scratch, "grid"), epochs=arguments.epochs, extrapolate=arguments.extrapolate
        )
        grid = {"eigenvectors": EIGENVECTORS, "smoothing": SMOOTHINGS, "epochs": arguments.epochs}
        winners = {}
        for search, cohort in cohorts.items():
            start = time.perf_counter()
            report = eigenslide.tune(
                **cohort,
                aggregator="cimil",
                set=grid,
                side_column="side",
                beta=BETAS,
                search=search,
            )
            seconds, winners[search] = time.perf_counter() - start, report.winner.selection_auroc
            print(
                f"tune --search {search}: {seconds:,.0f} s, {plain_s / seconds:.1f}× as fast, "
                f"{report.fits_run} fits; {report.winner.label} has AUROC {winners[search]:.3f} "
                "without the prior"
            )
    print(f"early stopping's winner less the grid's: {winners['optuna'] - winners['grid']:+.3f}")


if __name__ == "__main__":
    main()
