"""Scoring a registered model on an external cohort."""

from eigenslide.core.settings import Workspace, verb
from eigenslide.training.data.dataset import Notes
from eigenslide.training.evaluation.predictions import write_predictions
from eigenslide.training.model.held_out import score_cohort
from eigenslide.training.registry.models import load_model
from eigenslide.training.settings import EvaluateSettings
from eigenslide.training.tuning.results import Evaluation


@verb(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> Evaluation:
    """Score a registered model on labelled patients that it never saw."""
    model, notes = load_model(settings.model, Workspace.of(settings)), Notes()
    held_out = score_cohort(model, settings.features, settings, notes)
    if settings.out:
        write_predictions(settings.out, model.task, held_out.whole_bags)
    return Evaluation(
        **dict(held_out.scores),
        model=model.name,
        version=model.version,
        threshold=model.threshold,
        classes=held_out.dataset.counts(),
        excluded=dict(held_out.dataset.excluded),
        notes=notes,
    )
