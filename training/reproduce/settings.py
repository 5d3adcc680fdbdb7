"""The settings of `reproduce`."""

from dataclasses import KW_ONLY

from eigenslide.store.settings import Location, WorkspaceSettings, settings


@settings
class MagSettings(WorkspaceSettings):
    """Counting, averaging and MAg (Pang et al.), from the tile scores of their five networks."""

    data: Location
    """Folder with patients.csv and a table of tile scores for each network."""
    _: KW_ONLY
    labels: Location | None = None
    """The table of patient_id, msi and split, if it isn't the folder's patients.csv."""
    published: Location | None = None
    """Table of the published figures and SVM settings, if not the folder's expected.csv."""
