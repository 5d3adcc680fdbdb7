"""The verb `reproduce mag`."""

from pathlib import Path

from eigenslide.pipelines.cluster import connected
from eigenslide.store.errors import InputError
from eigenslide.store.settings import verb
from eigenslide.store.tables import read_table
from eigenslide.training.reproduce import mag_published
from eigenslide.training.reproduce.from_scores import Protocol, on_test, prior_table, score_tables
from eigenslide.training.reproduce.mag_published import Cells, Published
from eigenslide.training.reproduce.results import Cell, Reproduction, ResultTable
from eigenslide.training.reproduce.settings import MagSettings
from eigenslide.training.results import TuneReport

NOTES = [
    "As in the paper, bags are used whole and a patient is positive at 0.5 or more.",
    "The authors' SVM settings differ for each network. 'Chosen on validation' searches "
    "eigenslide's own grid without seeing the test split.",
    "The released scores of training tiles come from networks that were fitted on those tiles.",
]


@verb(MagSettings)
def reproduce_mag(settings: MagSettings) -> Reproduction:
    """Pang et al.'s table, through `import` and `tune`."""
    tables = score_tables(settings.data)
    if not tables:
        raise InputError(
            f"{settings.data} holds no table with a probability column; see docs/papers.md"
        )
    protocol = Protocol(settings.labels or str(Path(settings.data, "patients.csv")), settings)
    published = _published(settings, protocol)
    sets = {network: protocol.imported(network, table) for network, table in tables.items()}
    with connected():
        rows = [row for each in sets.items() for row in _rows(protocol, *each, published)]
        results = [ResultTable(title="Aggregating tile scores, on the test split", rows=rows)]
        if protocol.has_sides:
            results.append(prior_table(protocol, sets))
    unknown = ["Published figures are built in for the colorectal cohort only; see --published."]
    return Reproduction(
        paper="MAg (Pang et al., 2022)", tables=results, notes=NOTES + unknown * (not published)
    )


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
