"""From the folds' checkpoints to one encoder."""

import numpy as np
from safetensors.torch import save

from eigenslide.pipelines.encoders.finetuned import FILE_NAME, joined, metadata_of
from eigenslide.pipelines.encoders.heads import packed
from eigenslide.store.locations import read_file, write_file
from eigenslide.store.recipe import Folds, Frozen
from eigenslide.training.finetuning.checkpoints import load_checkpoint
from eigenslide.training.finetuning.job import Job

_BACKBONE = "network.backbone."
_HISTORY_FILE = "training.json"


class FoldHistory(Frozen):
    training_patients: int
    validation_patients: int
    accuracies: list[float]
    """Balanced tile accuracy on the validation patients after each epoch. It chose the epoch."""
    kept_epoch: int


class _History(Frozen):
    folds: list[FoldHistory]


def save_encoder(job: Job, memory: Folds, folder: str) -> list[FoldHistory]:
    checkpoints = [load_checkpoint(job.folder, fold) for fold in range(job.n_folds)]
    kept = [checkpoint.kept for checkpoint in checkpoints]
    heads = np.stack([np.column_stack([each["head.weight"], each["head.bias"]]) for each in kept])
    frozen = job.classifier().network.backbone.state_dict()
    trained = [
        {k.removeprefix(_BACKBONE): v for k, v in each.items() if k.startswith(_BACKBONE)}
        for each in kept
    ]
    state = {name: weight.contiguous().clone() for name, weight in joined(frozen, trained).items()}
    folds = memory.model_copy(update={"heads": packed(heads)})
    encoding = job.backbone.model_copy(update={"folds": folds})
    write_file(f"{folder}/{FILE_NAME}", save(state, metadata_of(encoding)))
    history = [
        FoldHistory(
            training_patients=job.training[fold].sum(),
            validation_patients=job.validation[fold].sum(),
            accuracies=checkpoint.accuracies,
            kept_epoch=checkpoint.kept_epoch,
        )
        for fold, checkpoint in enumerate(checkpoints)
    ]
    write_file(f"{folder}/{_HISTORY_FILE}", _History(folds=history).model_dump_json().encode())
    return history


def saved_history(folder: str) -> list[FoldHistory] | None:
    """None until the encoder is saved."""
    content = read_file(f"{folder}/{_HISTORY_FILE}")
    return None if content is None else _History.model_validate_json(content).folds
