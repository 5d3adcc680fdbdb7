"""A trained model in MLflow's `pyfunc` form, saved as code and data, without pickle."""

import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.pyfunc import save_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

from eigenslide.core.errors import InputError
from eigenslide.core.identifiers import patient_id_of
from eigenslide.training.model.predictor import Predictor, loose_bag
from eigenslide.training.model.trained import SPEC_FILE, WEIGHTS_FILE, Query, TrainedModel

_ENTRY = f"""\
from mlflow.models import set_model

from {__name__} import PatientScorer

set_model(PatientScorer())
"""
# One region of pixels would be three million numbers, which MLflow checks one by one.
_MAX_EXAMPLE_VALUES = 2**17
_TYPES = {str: DataType.string, float: DataType.double, int: DataType.long, bool: DataType.boolean}


class PatientScorer(PythonModel):
    """Takes a row for each tile, as the store's table has, and gives a row for each patient."""

    def load_context(self, context: PythonModelContext) -> None:
        self.model = TrainedModel.load(Path(context.artifacts[SPEC_FILE]).parent)
        self.predictor = Predictor(self.model)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        rows = []
        patients = model_input["patient_id"].map(cache(patient_id_of), na_action="ignore")
        for patient_id, tiles in model_input.groupby(patients, sort=False, dropna=False):
            if len({len(vector) for vector in tiles["vector"]}) > 1:
                raise InputError(f"the vectors of patient {patient_id!r} differ in length")
            bag = loose_bag(np.stack(list(tiles["vector"])))
            answer = self.predictor.answer(bag, self._query(tiles))
            rows.append(
                {
                    "patient_id": patient_id,
                    **dict(answer),
                    **self.model.task.further_columns(dict(answer)),
                }
            )
        answers = pd.DataFrame(rows, columns=list(_outputs(self.model)))
        # A server would write a missing number as NaN, which isn't JSON.
        whole = answers[list(self.model.task.answer_fields)].notna().all(axis=None)
        return answers if whole else answers.astype(object).where(answers.notna(), None)

    def _query(self, tiles: pd.DataFrame) -> Query:
        prior = self.model.prior
        return Query(
            _one_value(tiles, prior.column, prior.value_of) if prior else None,
            {each.name: _one_value(tiles, each.name, each.read) for each in self.model.covariates},
        )


def _one_value(tiles: pd.DataFrame, column: str, read: Callable[[str], object]) -> str | None:
    given = tiles[column].dropna().unique() if column in tiles else ()
    values = {read(str(value)) for value in given} - {None}
    if len(values) > 1:
        raise InputError(f"one patient's tiles disagree in column {column!r}")
    return next(map(str, values), None)


def _outputs(model: TrainedModel) -> dict[str, type]:
    further = dict.fromkeys(model.task.further_columns(model.check(Query())), float)
    facts = {"tiles": int, "clinical_absent": bool, "unlike_training": bool}
    return {"patient_id": str, **model.task.answer_fields, **facts, **further}


def save_pyfunc(model: TrainedModel, folder: Path) -> None:
    inputs = [ColSpec(DataType.string, "patient_id"), ColSpec(Array(DataType.double), "vector")]
    clinical = [model.prior.column] if model.prior else [each.name for each in model.covariates]
    inputs += [ColSpec(AnyType(), column, required=False) for column in clinical]
    outputs = [ColSpec(_TYPES[kind], name) for name, kind in _outputs(model).items()]
    tiles = min(model.spec.least_tiles, _MAX_EXAMPLE_VALUES // model.recipe.width)
    example = {"patient_id": ["example"] * tiles, "vector": [[0.0] * model.recipe.width] * tiles}
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        model.save(Path(scratch))
        entry = Path(scratch, "patient_scorer.py")
        entry.write_text(_ENTRY, "utf-8")
        save_model(
            str(folder),
            python_model=str(entry),
            artifacts={name: f"{scratch}/{name}" for name in (SPEC_FILE, WEIGHTS_FILE)},
            signature=ModelSignature(Schema([*inputs]), Schema([*outputs])),
            input_example=pd.DataFrame(example) if tiles else None,
            pip_requirements=[f"eigenslide=={version('eigenslide')}"],
        )
