"""ROC, precision-recall and calibration curves."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.reports.charts import MUTED, chart, lines
from eigenslide.training.reports.page import Picture
from eigenslide.training.results import Sheet

_MOST_BINS, _PATIENTS_PER_BIN = 10, 15

Curve = Callable[[Array, Array, Array], tuple[Array, Array]]


def roc_within(truth: Array, scores: Array, models: Array) -> tuple[Array, Array]:
    """The mean of each model's own ROC curve, weighted so that its area is the AUROC."""
    each = [(truth[models == m], scores[models == m]) for m in np.unique(models)]
    pairs = np.array([own.sum() * (~own).sum() for own, _ in each])
    own_curves = [roc_curve(*own)[:2] for own, count in zip(each, pairs, strict=True) if count]
    if not own_curves:
        return np.empty(0), np.empty(0)
    # Just before and just after each corner, so that vertical steps stay vertical.
    corners = np.unique(np.concatenate([x for x, _ in own_curves]))
    x = (corners[:, None] + (-1e-9, 1e-9)).ravel()
    heights = [np.interp(x, *curve) for curve in own_curves]
    return x.clip(0, 1), np.average(heights, axis=0, weights=pairs[pairs > 0])


def curves(
    sheets: Mapping[str, Sheet], classes: Sequence[str], fold_of: Mapping[str, int]
) -> list[Picture]:
    """With two classes, a line for each sheet. With more, one for each class, of the last sheet."""
    if len(classes) == 2:
        wanted = {title: (sheet, classes[1], "probability") for title, sheet in sheets.items()}
        of = f"for {classes[1]}"
    else:
        title, sheet = list(sheets.items())[-1]
        wanted = {name: (sheet, name, f"probability_{name}") for name in classes}
        of = f"of each class against the rest ({title.lower()})"
    groups = {
        title: (sheet.column("label") == name, sheet.column(column), _models(sheet, fold_of))
        for title, (sheet, name, column) in wanted.items()
    }
    patients = min(len(set(sheet.column("patient_id"))) for sheet in sheets.values())
    bins = int(np.clip(patients // _PATIENTS_PER_BIN, 3, _MOST_BINS))

    def drawing(curve: Curve, *, diagonal: bool = True, **style: object) -> Callable[[Axes], None]:
        def draw(axes: Axes) -> None:
            both = {title: group for title, group in groups.items() if len(set(group[0])) == 2}
            if diagonal:
                axes.plot((0, 1), (0, 1), ":", color=MUTED)
            lines({title: curve(*group) for title, group in both.items()}, axes, **style)
            axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))

        return draw

    roc = drawing(roc_within)
    precision = drawing(
        lambda truth, p, _: precision_recall_curve(truth, p, drop_intermediate=True)[1::-1],
        diagonal=False,
        drawstyle="steps-post",
    )
    calibration = drawing(
        lambda truth, p, _: calibration_curve(truth, p, n_bins=bins, strategy="quantile")[::-1],
        marker="o",
    )
    return [
        chart(roc, f"ROC {of}.", x="1 − specificity", y="Sensitivity"),
        chart(precision, f"Precision and recall {of}.", x="Recall", y="Precision"),
        chart(calibration, f"Calibration {of}.", x="Probability given", y="Share observed"),
    ]


def _models(sheet: Sheet, fold_of: Mapping[str, int]) -> Array:
    """A number for each fold and draw, within which scores may be compared."""
    folds = np.array([fold_of.get(patient, 0) for patient in sheet.column("patient_id")])
    draws = sheet.column("draw") if "draw" in sheet.columns else np.zeros_like(folds)
    return np.asarray(folds * (draws.max() + 1) + draws)
