"""The settings of the verbs that use a model."""

from dataclasses import KW_ONLY

from eigenslide.pipelines.settings import SlideSettings
from eigenslide.store.settings import Location, settings


@settings
class PredictSettings(SlideSettings):
    """Score patients with a model, from slides or from stored features."""

    model: Location
    """A registered model such as models:/NAME@champion, or a model's folder."""
    source: Location | None = None
    """Slides or tiles, as for embed. They are embedded by the model's own recipe."""
    _: KW_ONLY
    features: str | None = None
    """The feature set to score. With a source, the set that keeps its vectors."""
    clinical: Location | None = None
    """Table with each patient's value for the model's prior, such as the tumour's side."""
    clinical_column: str | None = None
    """The column that holds that value, if it isn't named as it was in training."""
    id_column: str | None = None
    """The clinical table's column of patient ids, if it can't be told."""
    out: Location | None = None
    """CSV file to write the scores to."""
