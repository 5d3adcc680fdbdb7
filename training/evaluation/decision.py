"""From an aggregator's own probabilities to a call: calibration, the prior, then the threshold."""

from dataclasses import dataclass

import numpy as np

from eigenslide.store.recipe import Frozen
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.evaluation.calibration import Calibration
from eigenslide.training.evaluation.metrics import Calls, Patients, discrimination
from eigenslide.training.evaluation.priors import Prior
from eigenslide.training.evaluation.thresholds import (
    calibrated_threshold,
    choose_threshold,
    predictions,
)

LEAST_PRIOR_GAIN = 0.005


class Decision(Frozen):
    """Everything that a model does after its aggregator."""

    calibration: Calibration | None
    prior: Prior | None
    threshold: float | None
    """None with more than two classes."""
    image_threshold: float | None
    """The threshold that the same rule gives without the prior."""

    def apply(self, own: Array, patients: Patients) -> tuple[Calls, Calls]:
        """The calls with the prior and without, for (patients, draws, classes) probabilities."""
        image = self.calibration.apply(own) if self.calibration else own
        final = _updated(image, self.prior, patients)
        return (
            Calls(final, predictions(final, self.threshold)),
            Calls(image, predictions(image, self.image_threshold)),
        )


@dataclass(frozen=True)
class DecisionRule:
    """How a `Decision` is learned from out-of-fold probabilities."""

    priors: tuple[Prior | None, ...] = (None,)
    """The first stays unless another raises the AUROC by `LEAST_PRIOR_GAIN`.

    If the first is None, the column must also be shown to tell more than the image does.
    """
    threshold: float | None = None
    """A fixed threshold. It is meant for the aggregator's own scale, so nothing is calibrated."""
    sensitivity: float | None = None

    def fit(self, own: Array, patients: Patients, weights: Array) -> Decision:
        """Learn from the patients that have weight, and from no other."""
        rows = np.flatnonzero(weights)
        own, patients, weights = own[rows], patients.take(rows), weights[rows].astype(np.float64)
        calibration = None
        if self.threshold is None:
            calibration = Calibration.fit(own, patients.labels, weights)
        image = calibration.apply(own) if calibration else own
        prior = self._prior(image, patients, weights)
        return Decision(
            calibration=calibration,
            prior=prior,
            threshold=self._threshold(image, prior, patients, weights),
            image_threshold=self._threshold(image, None, patients, weights),
        )

    def _prior(self, image: Array, patients: Patients, weights: Array) -> Prior | None:
        first, last = self.priors[0], self.priors[-1]
        if first is None and not (last and last.is_informative(image, patients, weights)):
            return None
        priors = [prior and prior.fit(image, patients, weights) for prior in self.priors]
        if len(priors) == 1:
            return priors[0]
        aurocs = np.concatenate(
            [discrimination(_updated(image, p, patients), patients, weights[None]) for p in priors]
        )
        return priors[np.argmax(aurocs > aurocs.max() - LEAST_PRIOR_GAIN)]

    def _threshold(
        self, image: Array, prior: Prior | None, patients: Patients, weights: Array
    ) -> float | None:
        if self.threshold is not None or image.shape[-1] > 2:
            return self.threshold
        scores, positive = _updated(image, prior, patients)[..., 1], patients.labels == 1
        if self.sensitivity is None and (prior is None or prior.kind == "odds"):
            return calibrated_threshold(scores, positive, weights)
        return choose_threshold(scores, positive, weights, sensitivity=self.sensitivity)


def _updated(image: Array, prior: Prior | None, patients: Patients) -> Array:
    return prior.update(image, patients) if prior else image
