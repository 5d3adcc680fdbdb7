"""From the files and folders that the user named to the slides and tiles in them."""

from collections import defaultdict

from eigenslide.pipelines.slides.formats import PICTURE_SUFFIXES
from eigenslide.pipelines.sources.downloads import problems_of_listed, with_problems
from eigenslide.pipelines.sources.kinds import largest_tile_px, slides_or_tiles, sort_out
from eigenslide.pipelines.sources.listing import each, list_files, look_up
from eigenslide.pipelines.sources.multi_file import with_companions
from eigenslide.pipelines.sources.records import Entry, File, Found
from eigenslide.store.locations import is_remote
from eigenslide.store.unfinished import whole_path


def find_listed(
    entries: list[Entry],
    ignored: dict[str, str],
    *,
    tile_px: int,
    has_mpp: bool,
) -> list[Found]:
    """The slides and tiles that the entries name, each with its entry's statements."""
    entries = list(map(_under_final_name, entries))
    uris = list(dict.fromkeys(uri for uri, _, _ in entries))
    files = dict(zip(uris, each(look_up, uris, remote=any(map(is_remote, uris))), strict=True))
    with_mpp = {uri for uri, stated, _ in entries if has_mpp or stated.mpp}

    found: dict[str, list[Found]] = {}
    single: dict[int, list[File]] = defaultdict(list)
    for uri, file in files.items():
        largest_px = largest_tile_px(tile_px, has_mpp=uri in with_mpp)
        if file is None:
            inside = sort_out(list_files(uri, ignored), ignored, largest_px=largest_px)
            empty = Found(File(uri, 0, 0), problem=f"the folder {uri!r} holds no slides or tiles")
            found[uri] = inside or [empty]
        else:
            single[largest_px].append(file)
    for largest_px, group in single.items():
        found |= {one.file.uri: [one] for one in slides_or_tiles(group, largest_px=largest_px)}
    named = [file for group in single.values() for file in group]
    found |= with_companions(named)
    problems = problems_of_listed(named)
    found |= {file.uri: with_problems(found[file.uri], problems) for file in named}
    listed = {
        (one.file, stated): one._replace(stated=stated, problem=one.problem or problem)
        for uri, stated, problem in entries
        for one in found[uri]
    }
    return list(listed.values())


def _under_final_name(entry: Entry) -> Entry:
    whole = whole_path(entry.uri, PICTURE_SUFFIXES)
    return entry._replace(uri=whole) if whole and look_up(entry.uri) else entry
