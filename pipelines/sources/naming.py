"""Giving every slide and tile its slide id and patient id.

A slide table or a manifest comes first, then a pattern, then patient folders, then a TCGA barcode.
With none of them a slide is its own patient, and a folder of tiles is one patient's, unless the
names suggest otherwise.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import (
    Barcode,
    patient_id_of,
    slide_id_of,
    tcga_barcode,
    without_extension,
)
from eigenslide.core.slide_table import patient_in
from eigenslide.pipelines.sources.listing import Found, Named

_GROUP_WORD = re.compile(
    r"msi(h|l|mut)?|mss|[dp]mmr|(non)?(tumou?r|cancer|msih?)s?|normal|benign|malignant|stroma"
    r"|pos(itive)?|neg(ative)?|mut(ant|ated)?|wt|wild(type)?|high|low|yes|no|true|false|controls?"
    r"|(non)?responders?|train(ing)?|val(id|idation)?|test(ing)?|luad|lusc|coad|read|gbm|lgg"
    r"|(class|label|fold|grade|split|batch)(es|s|\d*|[a-z])"
    r"|(cms|gleason|isup|stage|subtype|cluster|group|score)\d+"
)
_PLAIN_WORD = re.compile(
    r"tiles?|patch(es)?|images?|imgs?|slides|wsis?|data|jpe?g|png|tiff?|svs|he|set|type|non"
    r"|(5|10|20|40)x|x(5|10|20|40)|\d+px|level\d"
)
_TWO_WORD_GROUP = re.compile(
    r"(?<![a-z])(class|label|fold|grade|split|batch|level|msi|cms|gleason|isup|stage|subtype|cluster|group"
    r"|score)[\W_]+(?=\w\d*(?![^\W_]))"
)

# `colon_aca` or `03_COMPLEX`, but not `patient_a`.
_ONLY_WORDS = re.compile(r"(?!p(at(ient)?|t)?[\W_]|patient|case|subject)(\d\d?[\W_])?\D+", re.I)
_MAX_NUMBERED_CLASSES = 10

_LETTERED = re.compile(r"(?<![a-z])x[=_-]?(\d{1,9})[\W_]*y[=_-]?(\d{1,9})(?!\d)", re.IGNORECASE)
_BRACKETED = re.compile(r"\((\d{1,9})(?:\.\d+)?, ?(\d{1,9})(?:\.\d+)?\)")
_BARE = re.compile(r"(?:^|[-_ ])(\d{1,9})[-_ ](\d{1,9})$")
_ROW_AND_COLUMN = re.compile(r"(?<![a-z])r(ow)?_?\d+[-_]?c(ol)?_?\d+", re.IGNORECASE)
_NUMBER = re.compile(r"(?<!\d)\d+$")
# As in `blk-QWERTY-P12`.
_FINAL_ID = re.compile(r"[-_ ]((?!(?:[xyhwct]|col|tile|patch|img)\d)[a-z]+\d+)$", re.IGNORECASE)
_MIN_STEP_PX = 16

log = logging.getLogger(__name__)

_SAY_WHO = (
    "say who the patients are with --slide-table, --patient-pattern or --patient-folders, "
    "or with a manifest of path and patient_id"
)


@dataclass(frozen=True)
class _Folder:
    """A folder, seen from the source."""

    uri: str
    parts: tuple[str, ...]
    """The folders below the source that lead to it."""
    ids: tuple[str, ...]
    """Those of `parts` that could be a patient's or a slide's name."""

    @cached_property
    def barcode(self) -> Barcode | None:
        names = reversed(self.parts or (self.name,))
        return next(filter(None, map(tcga_barcode, names)), None)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @cached_property
    def owner(self) -> str:
        """The deepest folder with an id, else the source: `P1` for `P1/tumor` and `P1/stroma`."""
        below = self.parts[::-1].index(self.ids[-1]) if self.ids else len(self.parts)
        return self.uri.rsplit("/", below)[0]


@dataclass(frozen=True)
class Naming:
    root: str
    pattern: re.Pattern[str] | None
    patient_folders: bool

    def name(self, found: Sequence[Found]) -> list[Named]:
        places = self._places({one.file.folder for one in found})
        slides = [self._slide(one, places[one.file.folder]) for one in found if not one.is_tile]
        slides += self._tiles([one for one in found if one.is_tile], places)
        _check_clashes(slides)
        _check_barcodes(slides)
        _check_repeated_tiles(slides)
        own = sum(
            not first.is_tile and not first.stated.patient_id and slide.slide_id == slide.patient_id
            for slide in slides
            for first in slide.found[:1]
        )
        if own > 1 and not self.pattern and not self.patient_folders:
            log.info("each of %d slides is its own patient; if some share one, %s", own, _SAY_WHO)
        return slides

    def _places(self, folders: set[str]) -> dict[str, _Folder]:
        paths = {f: tuple(filter(None, f.removeprefix(self.root).split("/"))) for f in folders}
        siblings: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for parts in paths.values():
            for depth, part in enumerate(parts):
                siblings[parts[:depth]].add(part)
        return {
            folder: _Folder(
                folder,
                parts,
                tuple(
                    part
                    for depth, part in enumerate(parts)
                    if _could_be_an_id(part) and siblings[parts[:depth]] != {"0", "1"}
                ),
            )
            for folder, parts in paths.items()
        }

    def _told(self, one: Found, place: _Folder) -> tuple[str | None, str | None, str | None]:
        """The slide and the patient as far as the user has told them, and any problem."""
        slide, patient = one.stated.slide_id, one.stated.patient_id
        if patient:
            return slide, patient, None
        name = one.file.name
        if self.pattern:
            texts = (without_extension(name), name, "/".join((*place.parts, name)))
            match = next(filter(None, map(self.pattern.search, texts)), None)
            groups = match.groupdict() if match else {}
            patient = patient_in(match)
            problem = f"--patient-pattern {self.pattern.pattern!r} finds no patient in {name!r}"
            return slide or groups.get("slide"), patient, None if patient else problem
        if self.patient_folders:
            if not place.ids:
                problem = f"{one.file.uri!r} is in no patient's folder; move it into one"
                return slide, None, problem
            patient = patient_id_of(place.ids[0])
        return slide, patient, None

    def _slide(self, one: Found, place: _Folder) -> Named:
        slide, patient, problem = self._told(one, place)
        slide = slide or slide_id_of(one.name or one.file.name)
        if not patient:
            barcode = tcga_barcode(slide) or tcga_barcode(one.file.name) or place.barcode
            patient = barcode.patient if barcode else slide
        return Named(slide, patient, [one], one.problem or problem)

    def _tiles(self, tiles: list[Found], places: dict[str, _Folder]) -> list[Named]:
        groups: dict[tuple[str, str, str | None], list[Found]] = defaultdict(list)
        unowned: dict[str, list[Found]] = defaultdict(list)
        refused: dict[str, Named] = {}
        for one in tiles:
            place = places[one.file.folder]
            slide, patient, problem = self._told(one, place)
            barcode = tcga_barcode(one.file.name) or place.barcode
            if problem:
                label = "/".join(place.parts) or place.name
                refused.setdefault(place.uri, Named(label, "", [one], problem))
            elif barcode:
                patient = patient or barcode.patient
                groups[slide or barcode.slide or barcode.patient, patient, None].append(one)
            elif slide:
                groups[slide, patient or slide, None].append(one)
            elif patient:
                slide = "_".join([patient, *(part for part in place.ids if part != patient)])
                # Two folders of one name, such as MSI/001 and MSS/001, may be two people.
                by_folder = self.patient_folders and not one.stated.patient_id
                groups[slide, patient, place.owner if by_folder else None].append(one)
            else:
                unowned[place.owner].append(one)
        named = [Named(slide, patient, group) for (slide, patient, _), group in groups.items()]
        return named + _by_folder(unowned, places) + list(refused.values())


def _by_folder(owners: dict[str, list[Found]], places: dict[str, _Folder]) -> list[Named]:
    """One patient for each folder of tiles, unless that could merge two patients or split one."""
    ids = {owner: places[tiles[0].file.folder].ids for owner, tiles in owners.items()}
    shared = _shared_length(list(ids.values()))
    named = []
    by_top: dict[str, str] = {}
    for owner, tiles in owners.items():
        own = ids[owner][shared:]
        slide = own[0] if own else owner.rpartition("/")[2]
        below = {part for one in tiles for part in places[one.file.folder].parts}
        if not own and (_names_a_group(slide) or not all(map(_is_plain, below))):
            raise InputError(
                f"the tiles under {owner!r} are sorted by class or split, and their names hold "
                f"no TCGA barcode; {_SAY_WHO}"
            )
        if rivals := _rival_origins([one.file.name for one in tiles]):
            raise InputError(
                f"the tiles in {owner!r} seem to come from several slides ({some_of(rivals)}), "
                f"which may or may not be one patient's; {_SAY_WHO}"
            )
        if (other := by_top.setdefault(slide, owner)) != owner:
            raise InputError(
                f"the tiles in {other!r} and {owner!r} may or may not be one patient's; {_SAY_WHO}"
            )
        named.append(Named(slide, slide, tiles))
    folders = some_of(slide.slide_id for slide in named)
    # Tiles that each have a place of their own come from one slide, whatever their folder's name.
    if _could_be_classes({slide.slide_id for slide in named}) and not all(
        tile_coords([one.file.name for one in slide.found]) for slide in named
    ):
        raise InputError(f"the folders of tiles {folders} may be classes or patients; {_SAY_WHO}")
    if named:
        log.info("each folder of tiles is one patient: %s; if not, %s", folders, _SAY_WHO)
    return named


def _is_plain(folder: str) -> bool:
    return not _could_be_an_id(folder) and not _names_a_group(folder)


def _shared_length(paths: list[tuple[str, ...]]) -> int:
    """How many leading folders all paths share, such as a cohort's, short of any path's last."""
    levels = zip(*(path[:-1] for path in paths), strict=False)
    differing = (depth for depth, names in enumerate(levels) if len(set(names)) > 1)
    return next(differing, max(min(map(len, paths), default=0) - 1, 0))


def _check_clashes(slides: list[Named]) -> None:
    first: dict[str, Named] = {}
    clashes = [
        (other, slide)
        for slide in slides
        if slide.patient_id and (other := first.setdefault(slide.slide_id, slide)) is not slide
    ]
    if clashes:
        other, slide = clashes[0]
        more = f" ({len(clashes) - 1:,} more clash too)" if clashes[1:] else ""
        raise InputError(
            f"{other.found[0].file.uri!r} and {slide.found[0].file.uri!r} would both be slide "
            f"{slide.slide_id!r}{more}; rename one, or list them in a manifest with a slide_id each"
        )


def _check_barcodes(slides: list[Named]) -> None:
    first: dict[str, tuple[str, str]] = {}
    for slide in slides:
        file = slide.found[0].file
        if slide.patient_id and (barcode := tcga_barcode(file.name)):
            other, other_uri = first.setdefault(slide.patient_id, (barcode.patient, file.uri))
            if other != barcode.patient:
                raise InputError(
                    f"{other_uri!r} and {file.uri!r} would both belong to {slide.patient_id!r}, "
                    "but their barcodes name two patients; TCGA barcodes need no patient option"
                )


def _check_repeated_tiles(slides: list[Named]) -> None:
    """A name with a barcode is one tile wherever it lies, such as in `raw` and `normalised`."""
    for slide in slides:
        first: dict[str, str] = {}
        for file in (one.file for one in slide.found):
            other = first.setdefault(file.name, file.uri)
            if other != file.uri and tcga_barcode(file.name):
                raise InputError(
                    f"{other!r} and {file.uri!r} are the same tile of slide {slide.slide_id!r}; "
                    "give a folder that holds one copy"
                )


def _words(folder: str) -> list[str]:
    return re.findall(r"[^\W_]+", _TWO_WORD_GROUP.sub(r"\1", folder.casefold()))


def _could_be_an_id(folder: str) -> bool:
    """False for a name such as `MSS_JPEG`, `train` or `tiles`, which is nobody's."""
    return not all(_GROUP_WORD.fullmatch(w) or _PLAIN_WORD.fullmatch(w) for w in _words(folder))


def _names_a_group(folder: str) -> bool:
    """Whether a folder is named for a class or a split, and so holds many patients."""
    return not _could_be_an_id(folder) and any(map(_GROUP_WORD.fullmatch, _words(folder)))


def _could_be_classes(folders: Set[str]) -> bool:
    """Whether sibling folders are named as classes are: all by words, or counting from 0."""
    counting = set(map(str, range(min(len(folders), _MAX_NUMBERED_CLASSES))))
    return len(folders) > 1 and (folders == counting or all(map(_ONLY_WORDS.fullmatch, folders)))


def tile_coords(names: Sequence[str]) -> tuple[tuple[int, int], ...] | None:
    """Level-0 x and y, if every name holds them: `x512_y0`, `(512, 0)` or a final `_512_0`."""
    for pattern in (_LETTERED, _BRACKETED, _BARE):
        coords = []
        for name in names:
            if (found := pattern.search(without_extension(name))) is None:
                break
            coords.append((int(found[1]), int(found[2])))
        else:
            return tuple(coords) if _are_pixels(coords) else None
    return None


def _are_pixels(coords: list[tuple[int, int]]) -> bool:
    """Row and column numbers step by one, and a repeated place means several slides."""
    steps = (b - a for axis in zip(*coords, strict=True) for a, b in pairwise(sorted(set(axis))))
    return len(set(coords)) == len(coords) and all(step >= _MIN_STEP_PX for step in steps)


def _rival_origins(names: Sequence[str]) -> list[str]:
    """The beginnings or ends of tiles' names, if they suggest that there are several slides.

    Names that are all different, such as hashes, suggest nothing.
    """
    stems = list(map(without_extension, names))
    beginnings = Counter(map(_beginning, stems))
    shared = sum(count for count in beginnings.values() if count > 1)
    if len(beginnings) > 1 and 2 * shared >= len(names):
        return sorted(beginnings)
    endings = Counter(found[1] for found in map(_FINAL_ID.search, stems) if found)
    shared = sum(count for count in endings.values() if count > 1)
    return sorted(endings) if len(endings) > 1 and 2 * shared >= len(names) else []


def _beginning(stem: str) -> str:
    """A tile's name up to its place or number."""
    for pattern in (_LETTERED, _BRACKETED, _ROW_AND_COLUMN, _BARE, _NUMBER):
        if found := pattern.search(stem):
            return stem[: found.start()].rstrip("-_ [")
    return stem
