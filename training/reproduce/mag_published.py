"""What Pang et al. report, and the SVM settings that they released with their code."""

from typing import NamedTuple

from eigenslide.store.errors import InputError
from eigenslide.store.tables import read_table


class Published(NamedTuple):
    f1: float
    balanced_accuracy: float
    svm: dict[str, str | float] | None = None


Cells = dict[tuple[str, str], Published]
"""By network and method."""

COLORECTAL_PATIENTS = (360, 100)
"""In all, and in the test split."""

# For each network: F1 and balanced accuracy of the three methods, then C and the weight of MSI.
_COLORECTAL = {
    "resnet18": ((0.6032, 0.7438), (0.6032, 0.7438), (0.6230, 0.7573), 1.0, 0.9405),
    "mobilenet": ((0.4324, 0.6336), (0.4324, 0.6336), (0.6122, 0.7344), 1.3, 0.994),
    "efficientnet": ((0.5902, 0.7313), (0.5806, 0.7245), (0.6154, 0.7562), 0.9, 0.93),
    "dpn131": ((0.5714, 0.7084), (0.5714, 0.7084), (0.6316, 0.7583), 2.0, 0.96),
    "resnext101": ((0.4528, 0.6294), (0.4615, 0.6362), (0.5574, 0.7053), 1.0, 0.99),
}


def colorectal() -> Cells:
    cells = {}
    for network, (counting, averaging, mag, c, weight) in _COLORECTAL.items():
        cells[network, "counting"] = Published(*counting)
        cells[network, "averaging"] = Published(*averaging)
        cells[network, "mag"] = Published(
            *mag, {"kernel": "sigmoid", "C": c, "positive_weight": weight}
        )
    return cells


def read_published(uri: str) -> Cells:
    """Another cohort's figures, from a table with a row for each network and method."""
    columns = ("backbone", "method", "published_f1", "published_bacc", "kernel", "C", "weight_msi")
    table, cells = read_table(uri, wanted=columns), {}
    rows = zip(*map(table.cells, columns), strict=True)
    for index, (network, method, f1, accuracy, kernel, c, weight) in enumerate(rows):
        try:
            svm = (
                {"kernel": kernel, "C": float(c), "positive_weight": float(weight)}
                if kernel
                else None
            )
            cells[network, method.lower()] = Published(float(f1), float(accuracy), svm)
        except ValueError as error:
            raise InputError(f"{table.where(index)}: {error}; write numbers such as 0.61") from None
    return cells
