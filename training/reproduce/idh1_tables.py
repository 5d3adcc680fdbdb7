"""The IDH1 network's out-of-fold figures, laid out beside the paper's."""

from collections.abc import Sequence

import numpy as np
from sklearn.metrics import accuracy_score, precision_score, recall_score, roc_auc_score

from eigenslide.training.configuration import Configuration
from eigenslide.training.evaluation.metrics import Patients, discrimination
from eigenslide.training.evaluation.scores import defined
from eigenslide.training.reproduce.idh1_published import PUBLISHED, Figures, Variant
from eigenslide.training.reproduce.image_table import ImageBags
from eigenslide.training.reproduce.results import Cell, ResultTable
from eigenslide.training.search.fits import Fit
from eigenslide.training.search.ledger import Ledger
from eigenslide.training.search.space import varied

_COLUMNS = ("accuracy", "precision", "recall", "AUROC")


def variant_of(configuration: Configuration) -> Variant:
    return Variant(*(configuration.settings[name] for name in Variant._fields))


def beside_the_paper(ledgers: Sequence[Ledger], *, title: str) -> ResultTable:
    """A row for each network that was fitted or published."""
    rows, fitted = [], set()
    for ledger in ledgers:
        for index in _complete(ledger):
            fitted.add(variant := variant_of(ledger.job.configurations[index]))
            rows.append(_names(ledger, index) | _cells(_figures(ledger, index), variant))
    rows += [v.cells() | _cells(None, v) for v in PUBLISHED if v not in fitted]
    return ResultTable(title=title, rows=rows)


def tile_ranking(ledger: Ledger, images: ImageBags) -> ResultTable:
    """Each image is scored in its whole bag, by the fold's network that never saw that bag."""
    job, rows = ledger.job, []
    for index in _complete(ledger):
        aggregator, scores, truth = job.aggregator(index), [], []
        for fold in range(job.n_folds):
            aggregator.load_state(ledger.weights(Fit(index, fold)))
            for patient in np.flatnonzero(job.folds == fold).tolist():
                bag = job.features.bag_of_slides(job.sources[patient].slide_ids)
                scores.append(aggregator.tile_scores(bag.features))
                truth.append(images.positives_in(bag))
        auroc = float(roc_auc_score(np.concatenate(truth), np.concatenate(scores)))
        within = [roc_auc_score(t, s) for t, s in zip(truth, scores, strict=True) if t.std()]
        mixed = float(np.mean(within)) if within else None
        rows.append(_names(ledger, index) | {"all images": auroc, "within a bag": mixed})
    return ResultTable(title="AUROC of tile scores against the images' own labels", rows=rows)


def _complete(ledger: Ledger) -> list[int]:
    job = ledger.job
    return [i for i in range(len(job.configurations)) if len(ledger.folds_done(i)) == job.n_folds]


def _names(ledger: Ledger, index: int) -> dict[str, Cell]:
    configurations = ledger.job.configurations
    names = [*Variant._fields, *varied(configurations, "idh1")]
    return {name: str(configurations[index].settings[name]) for name in names}


def _figures(ledger: Ledger, index: int) -> Figures:
    """A patient is called positive at 0.5, as in the paper."""
    job, probabilities = ledger.job, ledger.out_of_fold(index)
    truth, called = np.repeat(job.labels, job.draws), probabilities[..., 1].ravel() >= 0.5
    patients = Patients(job.labels, job.folds, np.zeros_like(job.labels))
    return Figures(
        accuracy=accuracy_score(truth, called),
        precision=precision_score(truth, called, zero_division=np.nan),
        recall=recall_score(truth, called),
        auroc=discrimination(probabilities, patients)[0],
    )


def _cells(ours: Figures | None, variant: Variant) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for place, column in enumerate(_COLUMNS):
        for prefix, figures in (("", ours), ("published ", PUBLISHED.get(variant))):
            cells[prefix + column] = defined(figures[place]) if figures else None
    return cells
