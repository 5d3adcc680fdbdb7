"""The feature files at a location, and whose each slide is."""

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

from pyarrow import fs

from eigenslide.core.errors import InputError, SlideError
from eigenslide.core.identifiers import short_hash, slide_id_of, tcga_barcode, without_extension
from eigenslide.core.locations import filesystem, is_remote
from eigenslide.core.slide_table import SlideTable, compile_patient_pattern, patient_in
from eigenslide.store.exchange.settings import ImportSettings
from eigenslide.store.layout import SlideRecord
from eigenslide.store.unfinished import broken_link, find_unfinished, may_be_wanted, whole_path

log = logging.getLogger(__name__)

FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt")


class FeatureFile(NamedTuple):
    uri: str
    stem: str
    patches_uri: str | None
    stamp: str
    """Folders are left out, so that the files can move without being imported again."""
    problem: str | None = None
    """Why it can't be read yet: it or its patches file is half downloaded, or a broken link."""

    @property
    def is_tensor(self) -> bool:
        return self.uri.lower().endswith(".pt")


def list_feature_files(uri: str) -> list[FeatureFile] | None:
    """None if `uri` is a file of another kind. A `.pt` file gives way to its HDF5 twin."""
    files, path = filesystem(uri)
    root = files.get_file_info(path)
    scheme = "s3://" if is_remote(uri) else ""
    if root.type == fs.FileType.NotFound:
        nothing = f"there is nothing at {uri!r}; give a table, a feature file or a folder"
        raise InputError(broken_link(uri) or nothing)
    if root.is_file and not (
        path.lower().endswith(FEATURE_SUFFIXES) or whole_path(path, FEATURE_SUFFIXES)
    ):
        return None
    below = [root] if root.is_file else files.get_file_info(fs.FileSelector(path, recursive=True))
    sizes = {info.path: info.size for info in below if info.is_file}
    whole_of, problems = find_unfinished(sizes, FEATURE_SUFFIXES)
    if not scheme:
        problems |= _broken_links([root, *below])
    problems = {where: why for where, why in problems.items() if _may_be_features(where)}
    present = [
        info
        for info in below
        if info.is_file
        and info.path.lower().endswith(FEATURE_SUFFIXES)
        and info.path not in whole_of
        and info.path not in problems
    ]
    found = [
        info
        for info in sorted([*present, *map(fs.FileInfo, problems)], key=lambda info: info.path)
        if "/." not in info.path[len(path) :]
    ]
    if not found:
        raise InputError(f"{uri!r} holds no .h5 or .pt files; for a table, give the file itself")
    rest = [info for info in found if not _is_patches(info)] or found
    patches = {_id(i).removesuffix("_patches"): i for i in found if _is_patches(i)}
    patches = patches if len(rest) < len(found) else {}
    in_hdf5 = {_id(info) for info in rest if info.extension.lower() != "pt"}
    rest = [info for info in rest if info.extension.lower() != "pt" or _id(info) not in in_hdf5]
    if len(patches) > len(rest):
        log.info("%d slides have patches but no features", len(patches) - len(rest))
    return [
        FeatureFile(
            uri=scheme + info.path,
            stem=without_extension(info.base_name),
            patches_uri=scheme + beside.path if (beside := patches.get(_id(info))) else None,
            stamp=short_hash([(i.base_name, i.size, i.mtime_ns) for i in (info, beside) if i]),
            problem=problems.get(info.path) or (problems.get(beside.path) if beside else None),
        )
        for info in rest
    ]


def _broken_links(entries: list[fs.FileInfo]) -> dict[str, str]:
    """Arrow's listing leaves them out."""
    problems: dict[str, str] = {}
    for folder in (info.path for info in entries if info.type == fs.FileType.Directory):
        with os.scandir(folder) as inside:
            links = [entry.path for entry in inside if entry.is_symlink()]
        problems |= {link: why for link in links if (why := broken_link(link))}
    return problems


def _may_be_features(path: str) -> bool:
    """The slides and pictures that tools keep beside their features are not."""
    is_picture = without_extension(path) != path and not path.lower().endswith(FEATURE_SUFFIXES)
    return may_be_wanted(path) and not is_picture


def _is_patches(info: fs.FileInfo) -> bool:
    return bool(info.path.endswith(f"/patches/{info.base_name}"))


def _id(info: fs.FileInfo) -> str:
    return slide_id_of(info.base_name)


class PatientLookup:
    """A slide table comes first, then a pattern, the source itself, the store, and a barcode."""

    def __init__(self, settings: ImportSettings, known: Mapping[str, SlideRecord]) -> None:
        self._settings, self._known = settings, known
        self._table = SlideTable(settings.slide_table)
        self._pattern = (
            compile_patient_pattern(settings.patient_pattern) if settings.patient_pattern else None
        )
        self._their_own = 0

    def of(self, name: str, *, otherwise: str | None = None) -> str:
        """The patient of a slide or file of this name. `otherwise` is what the source states."""
        if patient_id := self._table.row(name).patient_id:
            return patient_id
        if self._pattern:
            if patient_id := patient_in(self._pattern.search(name)):
                return patient_id
            raise SlideError(f"--patient-pattern finds nothing in {name!r}; widen the pattern")
        if otherwise:
            return otherwise
        # A rerun that omits the slide table must not turn one patient back into several.
        old = self._known.get(slide_id := slide_id_of(name))
        if old and old.patient_id != slide_id:
            return old.patient_id
        if barcode := tcga_barcode(name):
            return barcode.patient
        if self._table.lists_patients:
            raise SlideError(f"the slide table gives {name!r} no patient; add a row for it")
        self._their_own += 1
        return slide_id

    def with_mpp(self, record: SlideRecord, name: str) -> SlideRecord:
        """The slide table's pixel size comes first, then the slide's own, then --slide-mpp."""
        stated = self._table.row(name).mpp or (None if record.mpp_filled_in else record.mpp)
        mpp = stated or self._settings.slide_mpp or record.mpp
        return record.model_copy(update={"mpp": mpp, "mpp_filled_in": bool(mpp and not stated)})

    def log_guesses(self) -> None:
        if self._their_own > 1:
            log.info(
                "each of %d slides is its own patient; if some share one, say so with "
                "--slide-table or --patient-pattern",
                self._their_own,
            )
