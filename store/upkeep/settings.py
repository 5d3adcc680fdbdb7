"""The settings of the `store` commands."""

from dataclasses import KW_ONLY
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from eigenslide.core.settings import Location, OneOrMore, WorkspaceSettings, settings

Ids = Annotated[tuple[str, ...], OneOrMore]


@settings
class ListSettings(WorkspaceSettings):
    """List the feature sets, with their sizes, recipes and tags."""


@settings
class EachSetSettings(WorkspaceSettings):
    _: KW_ONLY
    features: str | None = None
    """One feature set, in place of all."""


@settings
class StatusSettings(EachSetSettings):
    """List each slide as done, without tissue or failed, with the reason."""

    _: KW_ONLY
    tag: str | None = None
    """Show the feature set as it was at this tag."""


@settings
class ReportSettings(WorkspaceSettings):
    """Write a page on a feature set's quality: masks, tile counts, outliers and failures."""

    _: KW_ONLY
    features: str
    """The feature set."""
    out: Location | None = None
    """The HTML file, if not reports/SET.html in the workspace."""


@settings
class VerifySettings(EachSetSettings):
    """Read every row, and check counts, duplicates and finite values."""


@settings
class TagSettings(EachSetSettings):
    """Name the current version so that it stays readable, or list the tags."""

    name: str | None = None
    """The tag to add. Without it, the tags are listed."""
    _: KW_ONLY
    delete: bool = False
    """Remove the tag instead, unless a registered model learned from it."""


@settings
class CleanSettings(EachSetSettings):
    """Free the space of old versions that no tag holds."""

    _: KW_ONLY
    older_than_hours: NonNegativeFloat = 1.0
    """Spare younger versions, which a running job may be reading."""


@settings
class ReassignSettings(EachSetSettings):
    """Correct which patient a slide belongs to, without embedding it again."""

    _: KW_ONLY
    slide: Annotated[Ids, Field(min_length=1)]
    """The slide's id. May be repeated."""
    patient: Annotated[str, Field(min_length=1)]
    """The right patient."""


@settings
class DeleteSettings(EachSetSettings):
    """Delete slides, patients or a whole feature set."""

    _: KW_ONLY
    slide: Ids = ()
    """A slide's id. May be repeated."""
    patient: Ids = ()
    """A patient's id. May be repeated."""
    purge: bool = False
    """Erase them from the whole workspace and its old versions, and keep them out of later jobs."""
    whole_set: bool = False
    """Delete the feature set of --features, unless a registered model learned from it."""


@settings
class SearchSettings(WorkspaceSettings):
    """Find the tiles most like a stored tile or an image."""

    _: KW_ONLY
    features: str
    """The feature set to search."""
    slide: str | None = None
    """The slide of the stored tile to start from."""
    x: NonNegativeInt | None = None
    """A place within that tile, in level-0 pixels from the left."""
    y: NonNegativeInt | None = None
    """The same, from the top."""
    image: Location | None = None
    """An image of one tile, at the feature set's scale, to start from instead."""
    weights: Location | None = None
    """Where the encoder's weights are now, if they have moved."""
    top: Annotated[int, Field(ge=1, le=10_000)] = 10
    """How many tiles to find."""
    only_patient: Ids = ()
    """Search this patient's tiles only. May be repeated."""
    only_slide: Ids = ()
    """Search this slide's tiles only. May be repeated."""
    not_patient: Ids = ()
    """Leave this patient's tiles out. May be repeated."""
