import numpy as np
import pytest
import torch
from labelled_tiles import job_on

from eigenslide.core.errors import InputError
from eigenslide.pipelines.runtime.cluster import Node
from eigenslide.training.finetuning import loop
from eigenslide.training.finetuning.classifier import load_checkpoint
from eigenslide.training.finetuning.job import Placement, place


def train(job, on_step=int):
    loop.train_fold(job, 0, device=torch.device("cpu"), threads=1, on_step=on_step)
    return load_checkpoint(job.folder, 0)


def test_a_run_stopped_within_an_epoch_ends_with_the_same_weights(
    labelled_tiles, tiny_encoder, tmp_path, monkeypatch
):
    whole = train(job_on(labelled_tiles, tiny_encoder, tmp_path / "whole"))
    assert max(whole.accuracies) > 0.9

    def stop(step):
        if step == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0)
    job, steps = job_on(labelled_tiles, tiny_encoder, tmp_path / "stopped"), []
    with pytest.raises(KeyboardInterrupt):
        train(job, stop)
    resumed = train(job, steps.append)
    assert steps == list(range(9, 19))
    torch.testing.assert_close(resumed.kept, whole.kept, rtol=0, atol=0)


def test_the_best_epoch_is_kept(labelled_tiles, tiny_encoder, tmp_path, monkeypatch):
    accuracies = iter([0.6, 0.9, 0.7, 0.6, 0.9])
    monkeypatch.setattr(loop._Trainer, "_balanced_accuracy", lambda _: next(accuracies))
    three = train(job_on(labelled_tiles, tiny_encoder, tmp_path / "three"))
    two = train(job_on(labelled_tiles, tiny_encoder, tmp_path / "two", epochs=2))
    assert three.kept_epoch == 2
    torch.testing.assert_close(three.kept, two.kept, rtol=0, atol=0)


def test_other_patients_labels_change_nothing(labelled_tiles, tiny_encoder, tmp_path):
    jobs = [job_on(labelled_tiles, tiny_encoder, tmp_path / name, epochs=2) for name in "ab"]
    jobs[1].pool.labels[12:] = np.array([1, 1, 1, 0])
    torch.testing.assert_close(*(train(job).kept for job in jobs), rtol=0, atol=0)


def test_a_damaged_checkpoint_starts_afresh(tmp_path):
    (tmp_path / "fold-0.pt").write_bytes(b"not a checkpoint")
    assert load_checkpoint(str(tmp_path), 0).step == 0


def test_workers_share_the_cores_and_too_many_are_refused():
    gpus, cpus = [Node("a", 32, 4), Node("b", 8, 2)], [Node("a", 8, 0)]
    assert place(gpus, workers=None, device="auto", batch_size=32) == Placement(6, 4, True)
    assert place(cpus, workers=2, device="auto", batch_size=32) == Placement(2, 4, False)
    with pytest.raises(InputError, match="room for 8 workers"):
        place(cpus, workers=9, device="auto", batch_size=32)
    with pytest.raises(InputError, match="--device cpu"):
        place(cpus, workers=None, device="cuda", batch_size=32)
