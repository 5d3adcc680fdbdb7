"""What the `models` verbs take."""

from dataclasses import KW_ONLY

from eigenslide.core.settings import Location, WorkspaceSettings, settings
from eigenslide.training.cohorts.settings import Tables
from eigenslide.training.settings import ScoringSettings


@settings
class ListSettings(WorkspaceSettings):
    """List the registered versions side by side."""

    model: str | None = None
    """The name to list, if not all."""


@settings
class PromoteSettings(ScoringSettings):
    """Make the challenger champion, if it is no worse on the same held-out patients."""

    model: str
    """The model's name, or models:/NAME/VERSION to promote another version than the challenger."""
    _: KW_ONLY
    metric: str | None = None
    """What the challenger must be no worse in. By default the task's main metric, such as auroc."""
    force: bool = False
    """Promote without comparing."""
    labels: Tables = ()
    """A table of patients that neither version saw, to compare on in place of the test split."""
    features: str = ""
    """Feature set of those patients. By default, each version's own."""
    champion_features: str = ""
    """Their feature set for the champion, if its recipe differs from the challenger's."""
    target: str = ""
    """Column that holds the label, if it isn't named as it was in training."""


@settings
class RollbackSettings(WorkspaceSettings):
    """Give the alias champion back to the version that had it before the last promotion."""

    model: str
    """The model's name."""


@settings
class ExportSettings(WorkspaceSettings):
    """Write a version to a folder that works without the registry."""

    model: str
    """models:/NAME@champion or models:/NAME/VERSION."""
    out: Location
    """A folder that is new or empty."""
    _: KW_ONLY
    with_encoder: bool = False
    """Include the encoder's weights, so that slides can be scored offline. Mind their licence."""
    weights: Location | None = None
    """Path or s3:// URI of those weights, if they have moved."""
