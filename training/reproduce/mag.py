"""The verb `reproduce mag`."""

from pathlib import Path
from typing import Any, NamedTuple

from eigenslide.core.errors import InputError
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import absolute
from eigenslide.core.settings import values_of, verb
from eigenslide.core.tables import read_table
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.training.finetuning.finetune import finetune
from eigenslide.training.finetuning.settings import BackboneTrainingSettings
from eigenslide.training.reproduce.protocol import (
    PAPER_PATIENTS,
    Cell,
    Protocol,
    Reproduction,
    ResultTable,
    on_test,
    prior_table,
    score_tables,
)
from eigenslide.training.reproduce.settings import MagSettings
from eigenslide.training.tuning.results import TuneReport

NOTES = [
    "As in the paper, bags are used whole and a patient is positive at 0.5 or more.",
    "The authors' SVM settings differ for each network. 'Chosen on validation' searches "
    "eigenslide's own grid without seeing the test split.",
]
FROM_SCORES = "The released scores of training tiles come from networks fitted on those tiles."
FROM_TILES = (
    "Training and validation patients are scored out of fold, and those folds validate. The "
    "paper fits one network, and its SVM on that network's own training tiles."
)
PRESET_OF = {
    "resnet18": "mag-resnet18",
    "mobilenet": "mag-mobilenetv2",
    "efficientnet": "mag-efficientnet",
    "dpn131": "mag-dpn131",
    "resnext101": "mag-resnext101",
}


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


@verb(MagSettings)
def reproduce_mag(settings: MagSettings) -> Reproduction:
    """Pang et al.'s table, through `import` or `finetune`, and `tune`."""
    tables = score_tables(settings.data)
    protocol = Protocol(settings.labels or str(Path(settings.data, "patients.csv")), settings)
    published = _published(settings, protocol)
    sets = {network: protocol.imported(network, table) for network, table in tables.items()}
    with connected():
        sets = sets or _finetuned(settings, protocol)
        rows = [row for each in sets.items() for row in _rows(protocol, *each, published)]
        results = [ResultTable(title="Aggregating tile scores, on the test split", rows=rows)]
        if protocol.has_sides:
            results.append(prior_table(protocol, sets))
    notes = [*NOTES, FROM_SCORES if tables else FROM_TILES]
    if not published:
        notes.append("Published figures are built in for the colorectal cohort; see --published.")
    return Reproduction(paper="MAg (Pang et al., 2022)", tables=results, notes=notes)


def _finetuned(settings: MagSettings, protocol: Protocol) -> dict[str, str]:
    """The set of tile probabilities of each network, after fine-tuning it."""
    networks = {Path(settings.encoder).name: "mag-resnet18"} if settings.encoder else PRESET_OF
    options: dict[str, Any] = values_of(settings, BackboneTrainingSettings) | {
        "encoder": settings.encoder or (),
        "labels": protocol.labels,
        "target": "msi",
        "split_column": "split",
        "folds": settings.folds,
    }
    sets, patients = {}, read_table(protocol.labels).rows
    for network, preset in networks.items():
        name = f"mag-{short_hash(absolute(settings.data), preset, options, patients)[:8]}"
        report = finetune(
            settings.data, preset=preset, features=(name,), **options, **PAPER_PATIENTS
        )
        if report.failures:
            raise InputError(f"{report.failures[0].slide_id}: {report.failures[0].reason}")
        sets[network] = report.features[1]
    return sets


def _published(settings: MagSettings, protocol: Protocol) -> Cells:
    beside = Path(settings.data, "expected.csv").expanduser()
    if settings.published or beside.exists():
        return read_published(settings.published or str(beside))
    splits = read_table(protocol.labels, wanted=["split"]).cells("split")
    tested = sum(split.lower() == "test" for split in splits)
    is_colorectal = (len(splits), tested) == COLORECTAL_PATIENTS
    return colorectal() if is_colorectal else {}


def _rows(
    protocol: Protocol, network: str, features: str, published: Cells
) -> list[dict[str, Cell]]:
    rows = [
        _row(
            network,
            method,
            protocol.tuned(features, method, method),
            published.get((network, method)),
        )
        for method in ("counting", "averaging")
    ]
    if (theirs := published.get((network, "mag"))) and theirs.svm:
        report = protocol.tuned(features, "mag", "mag", set={"bins": 10, **theirs.svm})
        rows.append(_row(network, "MAg, authors' settings", report, theirs))
    chosen = protocol.tuned(features, "mag", "mag-searched", set={"bins": 10})
    return [*rows, _row(network, "MAg, chosen on validation", chosen, None)]


def _row(
    network: str, method: str, report: TuneReport, theirs: Published | None
) -> dict[str, Cell]:
    test = on_test(report)
    return {
        "network": network,
        "method": method,
        "F1": test.f1,
        "published F1": theirs.f1 if theirs else None,
        "BACC": test.balanced_accuracy,
        "published BACC": theirs.balanced_accuracy if theirs else None,
        "AUROC": test.auroc,
    }
