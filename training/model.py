"""A trained model: from a patient's tile vectors to a score. On disk it is JSON and safetensors."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from eigenslide.store.errors import InputError
from eigenslide.store.layout import storable
from eigenslide.store.recipe import Frozen, Recipe
from eigenslide.store.tables import is_missing
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.sides import side_of
from eigenslide.training.cohorts.spellings import value_key
from eigenslide.training.configuration import Configuration
from eigenslide.training.evaluation.decision import Decision
from eigenslide.training.evaluation.metrics import Patients
from eigenslide.training.evaluation.priors import Prior

FORMAT = 1
SPEC_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"


class Lineage(Frozen):
    """What a model learned from."""

    features: str
    store_tag: str
    patients: tuple[str, ...]
    """Fingerprints of the ids of all patients who had a say in its weights or its selection."""
    slides: tuple[str, ...]
    """Fingerprints of their slides' content."""


class ModelSpec(Frozen):
    format: Literal[1] = 1
    name: str
    recipe: Recipe
    target: str
    classes: tuple[str, ...]
    """Of two, the second is the positive one."""
    configuration: Configuration
    members: int
    decision: Decision
    lineage: Lineage


class Score(Frozen):
    probability: float
    """Of the positive class, or past two classes of the predicted one."""
    prediction: str
    image_probability: float
    """Of the same class, before the prior."""
    probabilities: dict[str, float]
    clinical_absent: bool
    """The model has a prior, but got no value that the prior knows."""


def fingerprint(text: str) -> str:
    """Lets a model recognise an id or a slide without listing it."""
    return hashlib.sha256(text.encode()).hexdigest()[:20]


class TrainedModel:
    """The mean of one configuration's fold models, then calibration, prior and threshold."""

    def __init__(self, spec: ModelSpec, weights: Sequence[Mapping[str, Array]]) -> None:
        self.spec, self.recipe, self.classes = spec, spec.recipe, spec.classes
        self.threshold: float | None = spec.decision.threshold
        self.prior: Prior | None = spec.decision.prior
        self.name = spec.name
        self.version: int | None = None
        """Its version in the registry. None if it was read from a folder."""
        self._members = [
            spec.configuration.build(spec.recipe.fold_width, len(spec.classes)) for _ in weights
        ]
        for member, state in zip(self._members, weights, strict=True):
            member.load_state(state)

    def score(self, features: Array, clinical_value: str | None = None) -> Score:
        """Score a patient's (N, D) tiles. The value may be spelled as in any table."""
        return self.decide(self.own_probabilities(features), clinical_value)

    def own_probabilities(self, features: Array) -> Array:
        """The aggregator's class probabilities, before calibration and the prior."""
        return np.asarray(self.fold_probabilities(features).mean(axis=0))

    def fold_probabilities(self, features: Array) -> Array:
        """Those of each fold's model, (folds, classes)."""
        tiles, each = self._checked(features), []
        for fold, member in enumerate(self._members):
            if fold == 0 or self.recipe.folds:
                summary = member.summary.compute(tiles[:, self.recipe.block(fold)])
            each.append(member.predict([summary])[0])
        return np.array(each)

    def decide(self, own: Array, clinical_value: str | None) -> Score:
        value, zero = self.prior_value(clinical_value), np.zeros(1, int)
        final, image = self.spec.decision.apply(
            own[None, None], Patients(zero, zero, zero, (value,))
        )
        predicted = int(final.predictions[0, 0])
        shown = 1 if len(self.classes) == 2 else predicted
        return Score(
            probability=final.probabilities[0, 0, shown],
            prediction=self.classes[predicted],
            image_probability=image.probabilities[0, 0, shown],
            probabilities=dict(zip(self.classes, final.probabilities[0, 0], strict=True)),
            clinical_absent=self.prior is not None and value is None,
        )

    def prior_value(self, text: str | None) -> str | None:
        """A clinical value as the prior's table spells it, or None if it isn't there."""
        if self.prior is None or text is None or is_missing(text):
            return None
        if not self.prior.sides:
            return next((v for v in self.prior.table if value_key(v) == value_key(text)), None)
        try:
            return side_of(text)
        except KeyError:
            raise InputError(
                f"{text!r} is no colorectal site that is known here; write left, right or unknown"
            ) from None

    def tile_scores(self, features: Array, *, class_index: int = 1) -> Array:
        """Each tile's evidence for a class, (N,). Higher is more."""
        tiles = self._checked(features)
        each = [
            member.tile_scores(tiles[:, self.recipe.block(fold)], class_index=class_index)
            for fold, member in enumerate(self._members)
        ]
        return np.asarray(np.mean(each, axis=0))

    def check_recipe(self, recipe: Recipe, *, features: str) -> None:
        """Refuse vectors that were made another way, even if they are as wide."""
        if differences := recipe.differences(self.recipe):
            raise InputError(
                f"feature set {features!r} wasn't made as model {self.name!r} expects: its "
                f"{'; its '.join(differences)}. Embed the slides with the model's recipe"
            )

    def save(self, folder: Path) -> None:
        weights = {
            f"{place}/{name}": array
            for place, member in enumerate(self._members)
            for name, array in member.state().items()
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / WEIGHTS_FILE).write_bytes(save(weights))
        (folder / SPEC_FILE).write_text(self.spec.model_dump_json(indent=1), "utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            stated = json.loads((folder / SPEC_FILE).read_bytes())
            if stated["format"] != FORMAT:
                raise InputError(
                    f"the model in {folder} has format {stated['format']}, and this eigenslide "
                    f"reads format {FORMAT}; upgrade eigenslide"
                )
            spec, weights = ModelSpec.model_validate(stated), load_file(folder / WEIGHTS_FILE)
            return cls(spec, [_of_member(weights.items(), place) for place in range(spec.members)])
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            RuntimeError,
            SafetensorError,
        ) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"the model in {folder} is damaged ({reason}); copy it again"
            ) from error

    def _checked(self, features: Array) -> Array:
        """In the store's precision, so that a patient's score is the same from any source."""
        if not len(features):
            raise InputError("a patient without tiles can't be scored")
        return storable(np.asarray(features), self.recipe)


def _of_member(weights: Iterable[tuple[str, Array]], place: int) -> dict[str, Array]:
    prefix = f"{place}/"
    return {name.removeprefix(prefix): array for name, array in weights if name.startswith(prefix)}
