"""What the names of folders and tiles say."""

import re
from collections import Counter
from collections.abc import Sequence, Set
from itertools import pairwise

from eigenslide.store.identifiers import without_extension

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
_MOST_NUMBERED_CLASSES = 10

_LETTERED = re.compile(r"(?<![a-z])x[=_-]?(\d{1,9})[\W_]*y[=_-]?(\d{1,9})(?!\d)", re.IGNORECASE)
_BRACKETED = re.compile(r"\((\d{1,9})(?:\.\d+)?, ?(\d{1,9})(?:\.\d+)?\)")
_BARE = re.compile(r"(?:^|[-_ ])(\d{1,9})[-_ ](\d{1,9})$")
_ROW_AND_COLUMN = re.compile(r"(?<![a-z])r(ow)?_?\d+[-_]?c(ol)?_?\d+", re.IGNORECASE)
_NUMBER = re.compile(r"(?<!\d)\d+$")
# As in `blk-QWERTY-P12`.
_FINAL_ID = re.compile(r"[-_ ]((?!(?:[xyhwct]|col|tile|patch|img)\d)[a-z]+\d+)$", re.IGNORECASE)
_SMALLEST_STEP_PX = 16


def _words(folder: str) -> list[str]:
    return re.findall(r"[^\W_]+", _TWO_WORD_GROUP.sub(r"\1", folder.casefold()))


def could_be_an_id(folder: str) -> bool:
    """False for a name such as `MSS_JPEG`, `train` or `tiles`, which is nobody's."""
    return not all(_GROUP_WORD.fullmatch(w) or _PLAIN_WORD.fullmatch(w) for w in _words(folder))


def names_a_group(folder: str) -> bool:
    """Whether a folder is named for a class or a split, and so holds many patients."""
    return not could_be_an_id(folder) and any(map(_GROUP_WORD.fullmatch, _words(folder)))


def could_be_classes(folders: Set[str]) -> bool:
    """Whether sibling folders are named as classes are: all by words, or counting from 0."""
    counting = set(map(str, range(min(len(folders), _MOST_NUMBERED_CLASSES))))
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
    return len(set(coords)) == len(coords) and all(step >= _SMALLEST_STEP_PX for step in steps)


def rival_origins(names: Sequence[str]) -> list[str]:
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
