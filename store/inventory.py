"""Which slides one version of a table holds."""

from collections import defaultdict

import lance
from pydantic import TypeAdapter

from eigenslide.store.layout import whole_slide
from eigenslide.store.locations import read_file, write_file
from eigenslide.store.records import SlideRecord

_ByFragment = dict[str, list[SlideRecord]]
_SAVED = TypeAdapter(_ByFragment)


class Inventory:
    """Reads each fragment's records once, however many versions share the fragment.

    What was read is saved at `cache_uri`, which spares the next process a request for every
    fragment. It is filed by the fragments' content, so it can be incomplete but never wrong.
    """

    def __init__(self, cache_uri: str) -> None:
        self.cache_uri = cache_uri
        self._runs: _ByFragment | None = None
        self._latest: tuple[int, dict[str, SlideRecord]] = (0, {})

    def slides(self, table: lance.LanceDataset) -> dict[str, SlideRecord]:
        version, slides = self._latest
        if version != table.version:
            by_slide = defaultdict(list)
            for runs in self._read(table).values():
                for run in runs:
                    by_slide[run.slide_id].append(run)
            slides = {slide_id: whole_slide(runs) for slide_id, runs in by_slide.items()}
            self._latest = table.version, slides
        return slides

    def save(self, table: lance.LanceDataset) -> None:
        write_file(self.cache_uri, _SAVED.dump_json(self._read(table), exclude_defaults=True))

    def _read(self, table: lance.LanceDataset) -> _ByFragment:
        known = self._runs
        if known is None:
            known = _SAVED.validate_json(read_file(self.cache_uri) or "{}")
        fragments = table.get_fragments()
        keys = {fragment.fragment_id: _content_key(fragment) for fragment in fragments}
        runs = {key: known.get(key, []) for key in keys.values()}
        if unread := [each for each in fragments if keys[each.fragment_id] not in known]:
            rows = table.scanner(
                columns=["slide"],
                filter="slide IS NOT NULL",
                fragments=unread,
                with_row_address=True,
            ).to_table()
            for row in rows.to_pylist():
                record = SlideRecord.model_validate_json(row["slide"])
                runs[keys[row["_rowaddr"] >> 32]].append(record)
        self._runs = runs
        return runs


def _content_key(fragment: lance.LanceFragment) -> str:
    # Data files never change, and a fragment's deletions only grow.
    metadata = fragment.metadata
    return f"{metadata.files[0].path}-{metadata.num_deletions}"
