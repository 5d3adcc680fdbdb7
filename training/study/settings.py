"""The settings of the verbs that work on a whole study."""

from eigenslide.core.settings import Location, WorkspaceSettings, settings
from eigenslide.pipelines.settings import RecipeSettings


@settings
class DemoSettings(WorkspaceSettings):
    """Write a small synthetic cohort and run the whole job on it."""


@settings
class InitSettings(WorkspaceSettings):
    """Write a study file to start from."""

    study: Location = "study.yaml"
    """The file to write."""


@settings
class CheckSettings(RecipeSettings):
    """Find what would fail, and estimate tiles, storage and time."""

    study: Location
    """A study file. Or slides, as for embed, whose flags then apply."""


@settings
class RunSettings(WorkspaceSettings):
    """Embed, tune and register, as a study file says."""

    study: Location
    """The study file."""
