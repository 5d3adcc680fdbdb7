"""Which slides one version of a table holds, and in which fragments."""

from collections import defaultdict

import lance

from eigenslide.store.layout import whole_slide
from eigenslide.store.records import SlideRecord

_Runs = list[SlideRecord]


class Inventory:
    """Reads each fragment's records once, however many versions share the fragment."""

    def __init__(self) -> None:
        self._runs: dict[str, _Runs] = {}
        self._latest: tuple[int, dict[str, SlideRecord]] = (0, {})

    def slides(self, table: lance.LanceDataset) -> dict[str, SlideRecord]:
        version, slides = self._latest
        if version != table.version:
            by_slide = defaultdict(list)
            for runs in self.by_fragment(table).values():
                for run in runs:
                    by_slide[run.slide_id].append(run)
            slides = {slide_id: whole_slide(runs) for slide_id, runs in by_slide.items()}
            self._latest = table.version, slides
        return slides

    def by_fragment(self, table: lance.LanceDataset) -> dict[int, _Runs]:
        fragments = table.get_fragments()
        keys = {fragment.fragment_id: _content_key(fragment) for fragment in fragments}
        known = self._runs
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
        return {fragment_id: runs[key] for fragment_id, key in keys.items()}


def _content_key(fragment: lance.LanceFragment) -> str:
    # Data files never change, and a fragment's deletions only grow.
    metadata = fragment.metadata
    return f"{metadata.files[0].path}-{metadata.num_deletions}"
