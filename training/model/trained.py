"""A trained model: from a patient's tile vectors to a score. On disk it is JSON and safetensors."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import SerializeAsAny
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import content_of, fingerprint, loose_id, patient_id_of
from eigenslide.core.settings import Frozen, given_once
from eigenslide.core.table_files import name_key
from eigenslide.store.layout import SlideRecord, storable
from eigenslide.store.recipe import Recipe
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.aggregators.summaries import Summary
from eigenslide.training.cohorts.settings import SlideType
from eigenslide.training.model.out_of_distribution import OutOfDistributionDetector
from eigenslide.training.tasks.base import Decision, Task
from eigenslide.training.tasks.covariates import CovariateDecision, design_matrix, read_decision
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tasks.priors import Prior
from eigenslide.training.tasks.registry import task_class

FORMAT = 1
MODEL_NAME = r"\w[\w.+ -]{0,127}"
SPEC_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"
_DETECTOR = "reference"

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
    """Of each of those patients' id and label."""
    folds_sha256: str
    """Of each one's id and fold."""
    code_version: str


class ModelSpec(Frozen):
    format: Literal[1] = 1
    name: str
    recipe: Recipe
    target: str
    event_column: str | None = None
    task: SerializeAsAny[Task]
    """On disk this is its name, and its fields stand beside it."""
    configuration: Configuration
    members: int
    decision: SerializeAsAny[Decision]
    least_tiles: int
    """A patient with fewer is too far from the training bags to be scored."""
    lineage: Lineage
    slide_type: SlideType | None = "all"
    """The kind of TCGA slide that it learned from. None if its slides had no barcodes."""
    grouped_by_tables: bool = False
    """Its patients had several slides each, which only a table said."""

    def to_json(self) -> str:
        stated = self.model_dump(mode="json")
        if taken := stated.keys() & stated["task"].keys():
            raise TypeError(f"a model has its own {some_of(taken)}, so its task can't")
        return json.dumps(stated | {"task": self.task.name} | stated["task"], indent=1)

    @classmethod
    def of_json(cls, stated: dict[str, Any]) -> Self:
        kind = task_class(stated.get("task"))
        own = {name: stated[name] for name in kind.model_fields if name in stated}
        rest = {name: value for name, value in stated.items() if name not in own}
        task = kind.model_validate(own)
        return cls.model_validate(
            rest | {"task": task, "decision": read_decision(task, stated["decision"])}
        )


def check_model_name(name: str) -> None:
    if not re.fullmatch(MODEL_NAME, name) or name != name.strip():
        raise InputError(
            f"{name!r} can't name a model; use up to 128 letters, digits, '-', '_' and '.'"
        )


@dataclass(frozen=True)
class Query:
    """What is known of a patient beside the tiles, in any spelling, and what is asked."""

    clinical_value: str | None = None
    """For the prior."""
    covariates: Mapping[str, str | None] = field(default_factory=dict)
    horizons: Sequence[float] = ()
    top_tiles: int = 0


def computed(summary: Summary, tiles: Array, fold: int) -> Array:
    return summary.compute(tiles)


class TrainedModel:
    """The mean of one configuration's fold models, then its decision."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Sequence[Mapping[str, Array]],
        detector: OutOfDistributionDetector | None,
    ) -> None:
        self.detector = detector
        self.encoder_weights: str | None = None
        """The copy of the encoder's weights that came in the model's folder, if one did."""
        self.spec, self.recipe, self.task = spec, spec.recipe, spec.task
        self.threshold: float | None = spec.decision.threshold
        self.prior: Prior | None = spec.decision.prior
        self.covariates = (
            spec.decision.covariates if isinstance(spec.decision, CovariateDecision) else ()
        )
        self.name = spec.name
        self.version: int | None = None
        """Its version in the registry. None if its folder doesn't say."""
        self.run_id: str | None = None
        self._patients, self._slides = set(spec.lineage.patients), set(spec.lineage.slides)
        self._members = [
            spec.configuration.build(spec.recipe.fold_width, spec.task) for _ in weights
        ]
        for member, state in zip(self._members, weights, strict=True):
            member.load_state(state)

    def scores(self, features: Array, summarise: Summarise = computed) -> Array:
        """The aggregator's own scores for a patient's (N, D) tiles, before the decision."""
        return np.asarray(self.fold_scores(features, summarise).mean(axis=0))

    def fold_scores(self, features: Array, summarise: Summarise = computed) -> Array:
        """Those of each fold's model, (folds, scores)."""
        groups = self._groups(features, summarise)
        return np.array(
            [m.predict([summary])[0] for members, _, summary in groups for m in members]
        )

    def explain(
        self, features: Array, *, class_index: int | None = None, summarise: Summarise = computed
    ) -> tuple[Array, Array]:
        """`scores`, and each tile's evidence for one of them, (N,). Higher is more.

        By default that is the positive class, or of more than two the most probable.
        """
        if class_index is None and (class_index := self.task.explained_score()) is None:
            class_index = int(self.scores(features, summarise).argmax())
        each = []
        for members, tiles, summary in self._groups(features, summarise):
            view = members[0].tile_view(tiles, summary)
            each += [member.explain(summary, view, class_index=class_index) for member in members]
        scores, evidence = (np.mean(values, axis=0) for values in zip(*each, strict=True))
        return scores, evidence

    def decide(self, scores: Array, query: Query) -> dict[str, Any]:
        """The task's answer, from the aggregator's own scores."""
        values = {name: [value] for name, value in self._covariate_values(query).items()}
        patient = Patients.of(
            np.zeros(1),
            clinical=[self.prior_value(query.clinical_value)],
            covariates=design_matrix(self.covariates, values, 1),
        )
        predictions = self.spec.decision.apply(scores[None, None], patient)
        details = self.spec.decision.details(predictions.scores[0, 0], query.horizons)
        return self.task.answer(predictions, 0, 0) | details

    def check(self, query: Query) -> dict[str, Any]:
        """Refuse a query before any tile is read. Gives an answer, for the sake of its fields."""
        return self.decide(self.task.scores(np.zeros(self.task.n_outputs)), query)

    def lacks_clinical(self, query: Query) -> bool:
        """Whether the prior or a covariate got no value that the model knows."""
        values = self._covariate_values(query)
        unknown = [each.read(values.get(each.name)) is None for each in self.covariates]
        return any(unknown) or bool(self.prior and self.prior_value(query.clinical_value) is None)

    def _covariate_values(self, query: Query) -> dict[str, str | None]:
        own = {name_key(each.name): each.name for each in self.covariates}
        if unknown := [name for name in query.covariates if name_key(name) not in own]:
            has = some_of(own.values()) or "none"
            raise InputError(f"the model has no covariate {some_of(unknown)}; it has {has}")
        return given_once((own[name_key(name)], value) for name, value in query.covariates.items())

    def knows(self, patient_id: str, slides: Iterable[SlideRecord]) -> bool:
        """Whether it learned from this patient, or from one of these slides under any id."""
        return self.knows_patient(patient_id) or any(self.knows_slide(s.digest) for s in slides)

    def knows_patient(self, patient_id: str) -> bool:
        return fingerprint(loose_id(patient_id_of(patient_id))) in self._patients

    def knows_slide(self, digest: str) -> bool:
        return bool(digest) and fingerprint(content_of(digest)) in self._slides

    def prior_value(self, text: str | None) -> str | None:
        return self.prior.value_of(text) if self.prior else None

    def class_index(self, name: str | None) -> int | None:
        return None if name is None else self.task.score_index(name)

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
        if self.detector:
            weights |= {f"{_DETECTOR}/{k}": array for k, array in self.detector._asdict().items()}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / WEIGHTS_FILE).write_bytes(save(weights))
        (folder / SPEC_FILE).write_text(self.spec.to_json(), "utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            stated = json.loads((folder / SPEC_FILE).read_bytes())
            if stated["format"] != FORMAT:
                raise InputError(
                    f"the model in {folder} has format {stated['format']}, and this eigenslide "
                    f"reads format {FORMAT}; upgrade eigenslide"
                )
            spec, weights = ModelSpec.of_json(stated), load_file(folder / WEIGHTS_FILE)
            members = [_under(place, weights.items()) for place in range(spec.members)]
            detector = _under(_DETECTOR, weights.items())
            return cls(spec, members, OutOfDistributionDetector(**detector) if detector else None)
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
