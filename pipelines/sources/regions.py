"""Finding each slide's file of annotated regions."""

from collections.abc import Sequence

from eigenslide.pipelines.sources.listing import each, list_files, look_up
from eigenslide.pipelines.sources.records import ABSENT, File, Named
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import IdIndex
from eigenslide.store.locations import absolute, is_remote


def find_regions(slides: Sequence[Named], regions: str | None) -> dict[str, File | str]:
    """For each slide id, its regions file or why it has none. Empty when no regions are given.

    Regions are part of the recipe, so once one slide has them every slide needs them.
    """
    stated = {s.slide_id: uri for s in slides if (uri := s.found[0].stated.regions_uri)}
    if regions is None and not stated:
        return {}
    files = each(look_up, stated.values(), remote=any(map(is_remote, stated.values())))
    found: dict[str, File | str] = {
        slide_id: file if file and file.size_bytes > 0 else f"there is no regions file at {uri!r}"
        for (slide_id, uri), file in zip(stated.items(), files, strict=True)
    }
    rest = [slide for slide in slides if slide.slide_id not in found]
    if regions is None:
        found |= {s.slide_id: "its row in the manifest has no regions file; add one" for s in rest}
    else:
        found |= _from_option(rest, absolute(regions))
    cut = "regions can't be applied to pre-cut tiles; embed the tiles without regions"
    return found | {slide.slide_id: cut for slide in slides if slide.found[0].is_tile}


def _from_option(slides: Sequence[Named], uri: str) -> dict[str, File | str]:
    file = look_up(uri)
    if file and file.size_bytes == ABSENT:
        raise InputError(f"there are no regions at {uri!r}; give a folder of GeoJSON files")
    if file and len(slides) == 1:
        return {slides[0].slide_id: file}
    by_name: dict[str, list[File]] = {}
    for one in [file] if file else list_files(uri, {}):
        stem, _, suffix = one.name.rpartition(".")
        if suffix.lower() in ("geojson", "json"):
            by_name.setdefault(stem, []).append(one)
    index = IdIndex(by_name)
    found: dict[str, File | str] = {}
    for slide in slides:
        names = index.candidates(slide.slide_id) or index.candidates(slide.found[0].file.name)
        files = [one for name in names for one in by_name[name]]
        if len(files) == 1:
            found[slide.slide_id] = files[0]
        elif files:
            found[slide.slide_id] = f"it has several regions files, {some_of(f.uri for f in files)}"
        else:
            found[slide.slide_id] = f"no regions file in {uri!r}; add {slide.slide_id}.geojson"
    return found
