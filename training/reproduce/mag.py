"""The verb `reproduce mag`."""

from pathlib import Path
from typing import Any

from eigenslide.pipelines.cluster import connected
from eigenslide.store.errors import InputError
from eigenslide.store.layout import short_hash
from eigenslide.store.locations import absolute
from eigenslide.store.settings import values_of, verb
from eigenslide.store.tables import read_table
from eigenslide.training.finetuning.finetune import finetune
from eigenslide.training.finetuning.settings import LessonSettings
from eigenslide.training.reproduce import mag_published
from eigenslide.training.reproduce.from_scores import (
    PAPER_PATIENTS,
    Protocol,
    on_test,
    prior_table,
    score_tables,
)
from eigenslide.training.reproduce.mag_published import Cells, Published
from eigenslide.training.reproduce.results import Cell, Reproduction, ResultTable
from eigenslide.training.reproduce.settings import MagSettings
from eigenslide.training.results import TuneReport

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
    options: dict[str, Any] = values_of(settings, LessonSettings) | {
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
        return mag_published.read_published(settings.published or str(beside))
    splits = read_table(protocol.labels, wanted=["split"]).cells("split")
    tested = sum(split.lower() == "test" for split in splits)
    is_colorectal = (len(splits), tested) == mag_published.COLORECTAL_PATIENTS
    return mag_published.colorectal() if is_colorectal else {}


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
