"""A trained model: from a patient's tile vectors to a score. On disk it is JSON and safetensors."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import content_of, loose_id, patient_id_of
from eigenslide.core.settings import Frozen
from eigenslide.core.tables import is_missing
from eigenslide.store.layout import SlideRecord, storable
from eigenslide.store.recipe import Recipe
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.aggregators.summaries import Summary
from eigenslide.training.cohorts.settings import SlideType
from eigenslide.training.cohorts.spellings import number_in, side_of, value_key
from eigenslide.training.model.out_of_distribution import Reference
from eigenslide.training.tasks.decision import Decision
from eigenslide.training.tasks.metrics import Patients
from eigenslide.training.tasks.priors import Prior

FORMAT = 1
SPEC_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"
_REFERENCE = "reference"

Summarise = Callable[[Summary, Array, int], Array]
"""Gives a summary of the tiles that one fold's model sees, perhaps without computing it."""


class Lineage(Frozen):
    """What a model learned from."""

    features: str
    store_tag: str
    patients: tuple[str, ...]
    """Fingerprints of the ids of all patients who had a say in its weights or its selection."""
    slides: tuple[str, ...]
    """Fingerprints of their slides' content."""
    labels_sha256: str
    """Of each of those patients' id and class."""
    folds_sha256: str
    """Of each one's id and fold."""
    code_version: str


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
    least_tiles: int
    """A patient with fewer is too far from the training bags to be scored."""
    lineage: Lineage
    slide_type: SlideType | None = "all"
    """The kind of TCGA slide that it learned from. None if its slides had no barcodes."""
    grouped_by_tables: bool = False
    """Its patients had several slides each, which only a table said."""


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


def computed(summary: Summary, tiles: Array, fold: int) -> Array:
    return summary.compute(tiles)


class TrainedModel:
    """The mean of one configuration's fold models, then calibration, prior and threshold."""

    def __init__(
        self, spec: ModelSpec, weights: Sequence[Mapping[str, Array]], reference: Reference | None
    ) -> None:
        self.reference = reference
        self.encoder_weights: str | None = None
        """The copy of the encoder's weights that came in the model's folder, if one did."""
        self.spec, self.recipe, self.classes = spec, spec.recipe, spec.classes
        self.threshold: float | None = spec.decision.threshold
        self.prior: Prior | None = spec.decision.prior
        self.name = spec.name
        self.version: int | None = None
        """Its version in the registry. None if its folder doesn't say."""
        self.run_id: str | None = None
        self._patients, self._slides = set(spec.lineage.patients), set(spec.lineage.slides)
        self._members = [
            spec.configuration.build(spec.recipe.fold_width, len(spec.classes)) for _ in weights
        ]
        for member, state in zip(self._members, weights, strict=True):
            member.load_state(state)

    def score(self, features: Array, clinical_value: str | None = None) -> Score:
        """Score a patient's (N, D) tiles. The value may be spelled as in any table."""
        return self.decide(self.own_probabilities(features), clinical_value)

    def own_probabilities(self, features: Array, summarise: Summarise = computed) -> Array:
        """The aggregator's class probabilities, before calibration and the prior."""
        return np.asarray(self.fold_probabilities(features, summarise).mean(axis=0))

    def fold_probabilities(self, features: Array, summarise: Summarise = computed) -> Array:
        """Those of each fold's model, (folds, classes)."""
        groups = self._groups(features, summarise)
        return np.array(
            [m.predict([summary])[0] for members, _, summary in groups for m in members]
        )

    def explain(
        self, features: Array, *, class_index: int | None = None, summarise: Summarise = computed
    ) -> tuple[Array, Array]:
        """`own_probabilities`, and each tile's evidence for a class, (N,). Higher is more.

        By default the class is the positive one, or of more than two the most probable.
        """
        if class_index is None:
            binary = len(self.classes) == 2
            class_index = 1 if binary else int(self.own_probabilities(features, summarise).argmax())
        each = []
        for members, tiles, summary in self._groups(features, summarise):
            view = members[0].tile_view(tiles, summary)
            each += [member.explain(summary, view, class_index=class_index) for member in members]
        own, scores = (np.mean(values, axis=0) for values in zip(*each, strict=True))
        return own, scores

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

    def knows(self, patient_id: str, slides: Iterable[SlideRecord]) -> bool:
        """Whether it learned from this patient, or from one of these slides under any id."""
        return self.knows_patient(patient_id) or any(self.knows_slide(s.digest) for s in slides)

    def knows_patient(self, patient_id: str) -> bool:
        return fingerprint(loose_id(patient_id_of(patient_id))) in self._patients

    def knows_slide(self, digest: str) -> bool:
        return bool(digest) and fingerprint(content_of(digest)) in self._slides

    def prior_value(self, text: str | None) -> str | None:
        """A clinical value as the prior's table spells it, or None if it isn't there."""
        if self.prior is None or text is None or is_missing(text):
            return None
        if self.prior.trend:
            if number_in(text) is None:
                raise InputError(f"the prior takes {self.prior.column!r} as a number, not {text!r}")
            return text
        if not self.prior.sides:
            return next((v for v in self.prior.table if value_key(v) == value_key(text)), None)
        try:
            return side_of(text)
        except KeyError:
            raise InputError(
                f"{text!r} is no colorectal site that is known here; write left, right or unknown"
            ) from None

    def class_index(self, name: str | None) -> int | None:
        places = {value_key(each): place for place, each in enumerate(self.classes)}
        if name is not None and value_key(name) not in places:
            raise InputError(f"there is no class {name!r}; the model has {some_of(self.classes)}")
        return None if name is None else places[value_key(name)]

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
        if self.reference:
            weights |= {f"{_REFERENCE}/{k}": array for k, array in self.reference._asdict().items()}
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
            members = [_under(place, weights.items()) for place in range(spec.members)]
            reference = _under(_REFERENCE, weights.items())
            return cls(spec, members, Reference(**reference) if reference else None)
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

    def _groups(
        self, features: Array, summarise: Summarise
    ) -> Iterator[tuple[list[Aggregator[Any]], Array, Array]]:
        """The fold models that see the same values, with those values and their summary."""
        if not len(features):
            raise InputError("a patient without tiles can't be scored")
        # In the store's precision, so that a patient's score is the same from any source.
        tiles = storable(np.asarray(features), self.recipe)
        groups = [[member] for member in self._members] if self.recipe.folds else [self._members]
        for fold, members in enumerate(groups):
            block = tiles[:, self.recipe.block(fold)]
            yield members, block, summarise(members[0].summary, block, fold)


def _under(part: object, weights: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    prefix = f"{part}/"
    return {name.removeprefix(prefix): array for name, array in weights if name.startswith(prefix)}
