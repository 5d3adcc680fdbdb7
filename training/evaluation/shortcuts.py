"""What bag size alone, hospital alone and the prior alone achieve."""

import numpy as np

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.evaluation.bag_size import size_bins, size_predicts_label
from eigenslide.training.evaluation.metrics import Patients, discrimination, judged_classes
from eigenslide.training.evaluation.priors import Prior
from eigenslide.training.evaluation.ranking import auroc
from eigenslide.training.evaluation.scores import Shortcuts, defined

_FOLDS = 5


def shortcuts(patients: Patients, sizes: Array, prior: Prior | None, n_classes: int) -> Shortcuts:
    """Each clue's AUROC within these patients."""
    labels, together = patients.labels, np.zeros(len(patients), int)
    rising = np.concatenate(
        [
            auroc(sizes[:, None], labels == c, np.ones((1, len(labels))), together)
            for c in judged_classes(n_classes)
        ]
    )
    size = np.fmax(rising, 1 - rising).mean()
    # The better of two noisy figures would overstate a relation that isn't there.
    if size_predicts_label(sizes, labels, level=0.05):
        size = np.fmax(size, _by_group(size_bins(sizes), labels, n_classes))

    hospital = np.nan
    if any(patients.hospitals):
        groups = np.unique(patients.hospitals.astype(str), return_inverse=True)[1]
        hospital = _by_group(groups, labels, n_classes)

    clinical = np.nan
    if prior and (prior.kind == "factors" or prior.trend):
        alone = prior.update(np.full((len(labels), 1, n_classes), 1 / n_classes), patients)
        clinical = discrimination(alone, Patients(labels, together, together))[0]
    elif prior:
        clinical = _by_group(patients.clinical, labels, n_classes)
    return Shortcuts(bag_size=defined(size), hospital=defined(hospital), prior=defined(clinical))


def _by_group(groups: Array, labels: Array, n_classes: int) -> float:
    """The cross-validated AUROC of each group's class shares, shrunk toward the cohort's."""
    from sklearn.model_selection import KFold

    if len(labels) < 2 * _FOLDS:
        return np.nan
    shares, folds = np.empty((len(labels), 1, n_classes)), np.empty(len(labels), int)
    splits = KFold(_FOLDS, shuffle=True, random_state=0).split(labels)
    for fold, (train, held) in enumerate(splits):
        counts = np.zeros((groups.max() + 1, n_classes))
        np.add.at(counts, (groups[train], labels[train]), 1)
        counts += counts.sum(axis=0) / len(train)
        shares[held, 0] = (counts / counts.sum(axis=1, keepdims=True))[groups[held]]
        folds[held] = fold
    return float(discrimination(shares, Patients(labels, folds, groups))[0])
