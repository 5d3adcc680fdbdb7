"""What discovery finds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from eigenslide.store.erased import Admission
from eigenslide.store.records import Failure


@dataclass(frozen=True, slots=True, kw_only=True)
class SlideSource:
    """One whole slide or region, or the pre-cut tiles of one slide."""

    slide_id: str
    patient_id: str
    uri: str
    """The file to open, or the folder of the first tile."""
    tile_files: tuple[str, ...] = field(default=(), repr=False)
    tile_coords: tuple[tuple[int, int], ...] | None = field(default=None, repr=False)
    """Each tile's x and y, where the file names hold them."""
    companions: tuple[str, ...] = field(default=(), repr=False)
    """The other files of a slide that has several, such as MRXS or DICOM."""
    mpp: float | None = None
    """The pixel size in µm that the user gave for this very slide."""
    fallback_mpp: float | None = None
    """The one given for a whole cohort, where it must not overrule other scanners' sizes."""
    regions_uri: str | None = None
    stamp: str = ""
    """Changes with the files' sizes and times, the pixel size and the regions file."""


class Rejected(Failure):
    patient_id: str
    """Empty if that is what is unknown."""
    absent_uri: str = ""
    """Its file that isn't there, such as one that is half downloaded."""


@dataclass(frozen=True)
class Sources:
    slides: list[SlideSource]
    """In order of slide id."""
    rejected: list[Rejected]
    """Slides that can't be used."""
    ignored: dict[str, str]
    """Files and folders that are not slides, each with the reason."""
    patients_stated: bool = False
    """A table, a pattern or the folders say who the patients are."""
    folder: str | None = None
    """The source, if that is a folder."""
    admission: Admission | None = None
    """Knows the slides that were left out, or readmitted, after a purge."""

    @property
    def have_regions(self) -> bool:
        return any(slide.regions_uri for slide in self.slides)


class File(NamedTuple):
    uri: str
    size_bytes: int
    modified_ns: int

    @property
    def folder(self) -> str:
        return self.uri.rpartition("/")[0] or "/"

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]


ABSENT = -1
"""The size of a file that a manifest or a link names, and that isn't there."""


class Stated(NamedTuple):
    """What a manifest or a slide table says about a file."""

    slide_id: str | None = None
    patient_id: str | None = None
    mpp: float | None = None
    regions_uri: str | None = None


class Entry(NamedTuple):
    """A file or folder that the user named."""

    uri: str
    stated: Stated = Stated()
    problem: str | None = None


class Found(NamedTuple):
    """A slide or a tile that has no id yet."""

    file: File
    is_tile: bool = False
    companions: tuple[File, ...] = ()
    name: str | None = None
    """What to call a slide whose file's name means nothing."""
    problem: str | None = None
    stated: Stated = Stated()


class Named(NamedTuple):
    """One slide's file, or all of its tiles, with ids."""

    slide_id: str
    patient_id: str
    found: list[Found]
    problem: str | None = None
