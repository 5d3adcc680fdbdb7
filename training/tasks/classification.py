"""Predicting a class. Scores are class probabilities, and of two classes the second is positive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.tables import Table, is_missing
from eigenslide.training.cohorts.patients import PatientTable
from eigenslide.training.cohorts.settings import TargetSettings
from eigenslide.training.cohorts.spellings import value_key
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.base import (
    Chart,
    DecisionRule,
    Example,
    Labels,
    Strata,
    Task,
    refuse_options,
)
from eigenslide.training.tasks.classes import order_classes, read_classes
from eigenslide.training.tasks.decision import ClassDecision
from eigenslide.training.tasks.metrics import (
    Difference,
    Metric,
    average_precision,
    defined,
    delong,
    in_mixed_folds,
    judged_classes,
    mcnemar,
    mean_auroc,
    ratio,
    roc_within,
)
from eigenslide.training.tasks.predictions import Patients, Predictions
from eigenslide.training.tasks.priors import priors_to_try

_MAX_BINS, _PATIENTS_PER_BIN = 10, 15
_MAX_EXAMPLES = 4
_SMOOTHING = 1e-4


class Classification(Task):
    name = "classification"
    metrics = {
        "auroc": Metric("AUROC"),
        "auprc": Metric("AUPRC"),
        "f1": Metric("F1"),
        "kappa": Metric("Kappa", low=-1),
        "accuracy": Metric("Accuracy"),
        "balanced_accuracy": Metric("Balanced accuracy"),
        "sensitivity": Metric("Sensitivity", one_sided=True),
        "specificity": Metric("Specificity", one_sided=True),
        "npv": Metric("NPV", one_sided=True),
    }
    chance = 0.5
    hospital_metrics = ("sensitivity", "specificity")
    leaderboard_metrics = ("f1", "kappa")
    answer_fields = {"probability": float, "prediction": str, "image_probability": float}
    decision_class = ClassDecision

    classes: tuple[str, ...]

    @property
    def binary(self) -> bool:
        return len(self.classes) == 2

    @classmethod
    def read_labels(cls, table: PatientTable, settings: TargetSettings) -> Labels:
        refuse_options(settings, ["event_column"], cls.name)
        cells = table.table.cells(settings.target)
        class_of, classes, notes = read_classes(
            [cells[row] for rows in table.rows.values() for row in rows], settings
        )
        # A value that the options leave out still contradicts another label of the same patient.
        stated = {c: class_of.get(c) or (None if is_missing(c) else "") for c in set(cells)}
        labels = table.merge(settings.target, [stated[cell] for cell in cells])
        return Labels(
            cls(classes=classes), {p: label for p, label in labels.items() if label}, notes
        )

    def for_labels(
        self, labels: Sequence[str], training: Sequence[str], target: str
    ) -> tuple[Self, list[str]]:
        positive = self.classes[1] if self.classes else None
        classes, notes = order_classes(
            labels, training_labels=training, positive=positive, target=target
        )
        return type(self)(classes=classes), notes

    def targets(self, labels: Sequence[str]) -> Array:
        place = {name: index for index, name in enumerate(self.classes)}
        return np.array([place[label] for label in labels], np.int64)

    def labels(self, targets: Array) -> dict[str, list[Any]]:
        return {"label": [self.classes[target] for target in targets]}

    def adopt(self, other: Self, targets: Array, settings: TargetSettings) -> Array:
        known = {value_key(name): place for place, name in enumerate(self.classes)}
        places = [known.get(value_key(name)) for name in other.classes]
        if self.binary and other.binary and (settings.positive or settings.negative):
            if places[0] == 1 or places[1] == 0:
                raise InputError(f"the model's positive class is {self.classes[1]!r}; keep it so")
            return targets
        if None in places:
            raise InputError(
                f"the model's classes are {some_of(self.classes)}, but the table has "
                f"{some_of(other.classes)}; say which is which with --positive or --relabel"
            )
        return np.asarray(np.array(places)[targets])

    def strata(self, targets: Array, count: int | None = None) -> Strata:
        return Strata(targets, self.classes, "class")

    def counts(self, targets: Array) -> dict[str, int]:
        return dict(zip(self.classes, self.strata(targets).counts().tolist(), strict=True))

    @property
    def n_outputs(self) -> int:
        """One logit for two classes, as in the papers."""
        return 1 if self.binary else len(self.classes)

    @property
    def score_names(self) -> tuple[str, ...]:
        return self.classes

    def weights(self, targets: Array) -> Array:
        """Inverse class frequencies."""
        counts = self.strata(targets).counts()
        if not counts.all():
            raise InputError(
                f"every class needs a training patient, but the counts are {counts.tolist()}; "
                "use fewer folds or merge the rare classes"
            )
        return np.asarray((counts.sum() / (len(counts) * counts))[targets])

    def ideal_scores(self, targets: Array) -> Array:
        return np.asarray(np.eye(len(self.classes))[targets])

    def loss_targets(self, targets: Array, *, smoothing: float = 0) -> Array:
        """y(1 − α) + α / classes."""
        return self.ideal_scores(targets) * (1 - smoothing) + smoothing / len(self.classes)

    def loss(self, outputs: Array, targets: Array, weights: Array) -> tuple[float, Array]:
        """Cross-entropy."""
        # Classes come first, as NumPy is slow along a short last axis.
        logits = np.array(self.for_each_score(outputs).T, order="C")
        logits -= logits.max(axis=0)
        logs = logits - np.log(np.exp(logits).sum(axis=0))
        errors = weights * (np.exp(logs) - targets.T)
        return -float((logs * targets.T).sum(axis=0) @ weights), errors[-self.n_outputs :].T

    def scores(self, outputs: Array) -> Array:
        # Double precision keeps confident patients apart, where fp32 would tie them at 1.
        return np.asarray(softmax(self.for_each_score(outputs.astype(np.float64)), axis=-1))

    def are_scores(self, values: Array) -> bool:
        return bool(((values >= 0) & (values <= 1)).all())

    def contrast(self, score_index: int) -> Array:
        if self.binary:
            return np.array([1.0 if score_index else -1.0])
        return np.asarray(np.eye(self.n_outputs)[score_index] - 1 / self.n_outputs)

    def outputs(self, scores: Array) -> Array:
        logs = np.log(scores + _SMOOTHING)
        return np.asarray(logs[..., 1:] - logs[..., :1] if self.binary else logs)

    def for_each_score(self, outputs: Array) -> Array:
        """A lone logit is shared out between the two classes."""
        return outputs * (-0.5, 0.5) if outputs.shape[-1] == 1 else outputs

    def decision_rule(self, settings: TuneSettings, clinical: Sequence[str | None]) -> DecisionRule:
        fixed = [settings.threshold is not None, settings.sensitivity is not None]
        if all(fixed):
            raise InputError("--threshold and --sensitivity both set the operating point; pass one")
        if any(fixed) and not self.binary:
            raise InputError(
                f"a threshold needs two classes, but there are {some_of(self.classes)}; "
                "pass --positive and --negative"
            )
        priors = priors_to_try(settings, clinical, len(self.classes))
        return DecisionRule(priors, settings.threshold, settings.sensitivity)

    def fit_decision(
        self, rule: DecisionRule, scores: Array, patients: Patients, weights: Array
    ) -> ClassDecision:
        return ClassDecision.fit(rule, scores, patients, weights)

    def measure(self, predictions: Predictions, weights: Array) -> dict[str, Array]:
        """With two classes a metric is about the positive one, and with more it is their mean."""
        patients, judged = predictions.patients, judged_classes(len(self.classes))
        truth = self.ideal_scores(patients.targets)
        shares = self.ideal_scores(predictions.calls).mean(axis=1)
        actual, called, right = weights @ truth, weights @ shares, weights @ (truth * shares)
        total = actual.sum(axis=1, keepdims=True)
        cleared = weights @ ((1 - truth) * (1 - shares))
        sensitivity = ratio(right, actual)
        accuracy = ratio(right, total).sum(axis=1)
        chance = ratio(actual * called, total**2).sum(axis=1)
        by_class = {
            "f1": ratio(2 * right, (actual + called) * (actual > 0)),
            "sensitivity": sensitivity,
            "specificity": ratio(cleared, total - actual),
            "npv": ratio(cleared, weights @ (1 - shares)),
        }
        precisions = [
            average_precision(predictions.scores[..., c], patients.targets == c, weights)
            for c in judged
        ]
        return {
            "auroc": self.main_score(predictions.scores, patients, weights),
            "auprc": np.mean(precisions, axis=0),
            "kappa": ratio(accuracy - chance, (1 - chance) * ((actual > 0).sum(axis=1) > 1)),
            "accuracy": accuracy,
            "balanced_accuracy": sensitivity.mean(axis=1),
            **{name: values[:, judged].mean(axis=1) for name, values in by_class.items()},
        }

    def main_score(self, scores: Array, patients: Patients, weights: Array) -> Array:
        return mean_auroc(scores, patients, weights)

    def sample_size(self, metric: str, patients: Patients) -> int:
        """Those of the metric's own class, or else of the rarest."""
        targets = patients.targets
        if metric == "auroc":
            targets = targets[in_mixed_folds(targets, patients.folds)]
        counts = np.unique(targets, return_counts=True)[1]
        own = {"specificity": counts[0], "sensitivity": counts[-1]} if len(counts) <= 2 else {}
        return int({"accuracy": len(targets), **own}.get(metric, counts.min()))

    def compare(self, first: Predictions, second: Predictions) -> list[Difference]:
        both, targets = (first, second), first.patients.targets
        # McNemar's test counts each patient once, so of several sub-bags it takes the first.
        right = [each.calls[:, 0] == targets for each in both]
        tests = [
            Difference(
                test="McNemar",
                measure="accuracy",
                first=right[0].mean(),
                second=right[1].mean(),
                p_value=mcnemar(*right),
            )
        ]
        if self.binary:
            a, b = (mean_auroc(each.scores, each.patients, each.patients.once()) for each in both)
            scores = first.scores[..., 1], second.scores[..., 1]
            tests.append(
                Difference(
                    test="DeLong",
                    measure="AUROC",
                    first=defined(a[0]),
                    second=defined(b[0]),
                    p_value=delong(
                        targets == 1, scores, (first.patients.folds, second.patients.folds)
                    ),
                )
            )
        return tests

    def answer(self, predictions: Predictions, row: int, draw: int) -> dict[str, Any]:
        """`probability` is of the positive class, or past two classes of the predicted one."""
        called, probabilities = predictions.calls[row, draw], predictions.scores[row, draw].tolist()
        shown = 1 if self.binary else called
        return {
            "probability": probabilities[shown],
            "prediction": self.classes[called],
            "image_probability": float(predictions.image_alone.scores[row, draw, shown]),
            "probabilities": dict(zip(self.classes, probabilities, strict=True)),
        }

    def further_columns(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        by_class = () if self.binary else self.classes
        return {
            f"probability_{name}": answer.get("probabilities", {}).get(name) for name in by_class
        }

    @classmethod
    def of_files(
        cls, files: Sequence[tuple[Table, Self | None]], *, positive: str | None = None
    ) -> Self:
        names = {n for file, _ in files for c in ("label", "prediction") for n in file.cells(c)}
        names.update(*(_classes_with_columns(file) for file, _ in files))
        if len(names) > 2:
            return cls(classes=tuple(sorted(names)))
        # A file's highest probability is called positive, unless all its calls are alike.
        shown = {
            task.classes[1] if task else calls[file.numbers("probability").argmax()]
            for file, task in files
            if len(set(calls := file.cells("prediction"))) == 2 or task
        }
        if len(shown) > 1:
            raise InputError(
                f"the two give probabilities of different classes, {some_of(sorted(shown))}; "
                "tune both with the same --positive"
            )
        if shown and positive not in (None, *shown):
            raise InputError(f"the probabilities are those of {some_of(shown)}; omit --positive")
        if not shown and positive not in names:
            listed = some_of(sorted(names))
            raise InputError(f"pass --positive with the positive class, one of {listed}")
        positive = str(next(iter(shown), positive))
        return cls(classes=(next(iter(names - {positive}), ""), positive))

    def read_answers(self, file: Table) -> tuple[Array, Array, Array]:
        probability, listed = file.numbers("probability"), _classes_with_columns(file)
        columns = [1 - probability, probability]
        if not self.binary:
            columns = [
                file.numbers(f"probability_{name}") if name in listed else 0 * probability
                for name in self.classes
            ]
        targets, calls = (self.targets(file.cells(name)) for name in ("label", "prediction"))
        return targets, np.column_stack(columns), calls

    def explained_score(self) -> int | None:
        return 1 if self.binary else None

    def facts(self, target: str) -> dict[str, str]:
        positive = {"Positive class": self.classes[1]} if self.binary else {}
        return {"Predicts": f"{target}: {' or '.join(self.classes)}", **positive}

    def charts(self, groups: Mapping[str, Predictions]) -> list[Chart]:
        """With two classes, a line for each group. With more, one for each class of the last."""
        from sklearn.calibration import calibration_curve
        from sklearn.metrics import precision_recall_curve

        if self.binary:
            wanted = {title: (group, 1) for title, group in groups.items()}
            of = f"for {self.classes[1]}"
        else:
            title, last = list(groups.items())[-1]
            wanted = {name: (last, place) for place, name in enumerate(self.classes)}
            of = f"of each class against the rest ({title.lower()})"
        bins = int(np.clip(min(map(len, groups.values())) // _PATIENTS_PER_BIN, 3, _MAX_BINS))
        roc, precision, calibration = {}, {}, {}
        for title, (group, place) in wanted.items():
            truth = (group.patients.targets == place).repeat(group.draws)
            given = group.scores[..., place].ravel()
            models = group.patients.folds[:, None] * group.draws + np.arange(group.draws)
            if 0 < truth.sum() < len(truth):
                roc[title] = roc_within(truth, given, models.ravel())
                precision[title] = precision_recall_curve(truth, given, drop_intermediate=True)[
                    1::-1
                ]
                calibration[title] = calibration_curve(
                    truth, given, n_bins=bins, strategy="quantile"
                )[::-1]
        square = partial(Chart, unit_square=True)
        return [
            square(f"ROC {of}.", "1 − specificity", "Sensitivity", roc, diagonal=True),
            square(f"Precision and recall {of}.", "Recall", "Precision", precision, "steps"),
            square(
                f"Calibration {of}.",
                "Probability given",
                "Share observed",
                calibration,
                "marked line",
                diagonal=True,
            ),
        ]

    def examples(self, predictions: Predictions) -> dict[str, list[Example]]:
        """The most confident calls of each class, right and wrong."""
        calls, targets = predictions.calls, predictions.patients.targets
        each = max(1, _MAX_EXAMPLES // len(self.classes))
        found: dict[str, list[Example]] = {"Right calls": [], "Wrong calls": []}
        for place in range(len(self.classes))[::-1][:_MAX_EXAMPLES]:
            confidence = np.where(calls == place, predictions.scores[..., place], -1)
            order = np.argsort(-confidence.max(axis=1), kind="stable")
            order = order[(calls[order] == place).any(axis=1)]
            right = targets[order] == place
            for examples, rows in zip(found.values(), (order[right], order[~right]), strict=True):
                for row in rows[:each].tolist():
                    answer = self.answer(predictions, row, confidence[row].argmax())
                    sentence = (
                        f"is {self.classes[targets[row]]}, and was called {answer['prediction']} "
                        f"at a probability of {answer['probability']:.3f}"
                    )
                    examples.append(Example(row, place, sentence))
        return found


def _classes_with_columns(file: Table) -> list[str]:
    """Those that have a column of probabilities, as each has where there are more than two."""
    names = [c.removeprefix("probability_") for c in file.columns if c.startswith("probability_")]
    return names if len(names) > 2 else []
