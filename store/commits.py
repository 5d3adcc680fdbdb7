"""Replacing slides in a table: whole, once, and safely beside other writers."""

import random
import time
from collections.abc import Callable, Collection, Sequence

import lance
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata

from eigenslide.store.errors import JobError
from eigenslide.store.inventory import Inventory
from eigenslide.store.layout import one_of

ATTEMPTS = 50

# Lance lets appends pass each other, which would store a slide twice when two jobs race. Updates
# that remove the same fragment do conflict, so each of ours removes one that never exists.
_TURNSTILE = 2**32 - 2


def replace_slides(
    latest: Callable[[], lance.LanceDataset],
    inventory: Inventory,
    *,
    slide_ids: Collection[str],
    fragments: Sequence[FragmentMetadata],
) -> None:
    """In one commit, drop every row of `slide_ids` and add the rows of `fragments`."""
    for attempt in range(ATTEMPTS):
        table = latest()
        emptied, thinned = [], []
        for fragment_id, runs in inventory.by_fragment(table).items():
            if held := {run.slide_id for run in runs if run.slide_id in slide_ids}:
                fragment = table.get_fragment(fragment_id)
                assert fragment is not None
                if (rest := fragment.delete(one_of("slide_id", held))) is None:
                    emptied.append(fragment_id)
                else:
                    thinned.append(rest)
        if not (fragments or emptied or thinned):
            return
        change = lance.LanceOperation.Update(
            removed_fragment_ids=[*emptied, _TURNSTILE],
            updated_fragments=thinned,
            new_fragments=list(fragments),
        )
        try:
            lance.LanceDataset.commit(table, change, read_version=table.version)
        except CommitConflictError:
            time.sleep(random.uniform(0, 0.05 * attempt))
        else:
            return
    raise JobError(f"other writers won {ATTEMPTS} commits in a row on {table.uri}; run this again")
