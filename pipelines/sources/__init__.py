"""From what the user points at to a list of slides, each with its id and its patient."""

from eigenslide.pipelines.sources.discovery import discover
from eigenslide.pipelines.sources.listing import SlideSource, Sources, content_digest

__all__ = ["SlideSource", "Sources", "content_digest", "discover"]
