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

Curve = Callable[[Array, Array], tuple[Array, Array]]


def curves(sheets: Mapping[str, Sheet], classes: Sequence[str]) -> list[Picture]:
    """With two classes, a line for each sheet. With more, one for each class, of the last sheet."""
    if len(classes) == 2:
        wanted = {title: (sheet, classes[1], "probability") for title, sheet in sheets.items()}
        of = f"for {classes[1]}"
    else:
        title, sheet = list(sheets.items())[-1]
        wanted = {name: (sheet, name, f"probability_{name}") for name in classes}
        of = f"of each class against the rest ({title.lower()})"
    groups = {
        title: (sheet.column("label") == name, sheet.column(column))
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

    roc = drawing(lambda truth, p: roc_curve(truth, p)[:2])
    precision = drawing(
        lambda truth, p: precision_recall_curve(truth, p, drop_intermediate=True)[1::-1],
        diagonal=False,
        drawstyle="steps-post",
    )
    calibration = drawing(
        lambda truth, p: calibration_curve(truth, p, n_bins=bins, strategy="quantile")[::-1],
        marker="o",
    )
    return [
        chart(roc, f"ROC {of}.", x="1 − specificity", y="Sensitivity"),
        chart(precision, f"Precision and recall {of}.", x="Recall", y="Precision"),
        chart(calibration, f"Calibration {of}.", x="Probability given", y="Share observed"),
    ]
