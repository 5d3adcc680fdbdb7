"""From what the user points at to a list of slides, each with its id and its patient."""

from eigenslide.pipelines.sources.digest import content_digest
from eigenslide.pipelines.sources.discovery import discover
from eigenslide.pipelines.sources.records import SlideSource, Sources

__all__ = ["SlideSource", "Sources", "content_digest", "discover"]
