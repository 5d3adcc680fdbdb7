"""Replacing slides in a table: whole, once, and safely beside other writers."""

import random
import time
from collections.abc import Callable, Collection, Sequence, Set
from contextlib import suppress
from functools import partial
from uuid import uuid4

import lance
import numpy as np
import pyarrow as pa
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata

from eigenslide.core.errors import InputError, JobError
from eigenslide.core.locations import remove_folder
from eigenslide.store.lance_tables import create_table
from eigenslide.store.layout import SIDE_FOLDER, one_of
from eigenslide.store.sidecars import Inventory

ATTEMPTS = 50

# Lance lets appends pass each other, which would store a slide twice when two jobs race. Updates
# that remove the same fragment do conflict, so each of ours removes one that never exists.
_TURNSTILE = 2**32 - 2


def replace_slides(
    latest: Callable[[], lance.LanceDataset],
    inventory: Inventory,
    *,
    slide_ids: Set[str],
    fragments: Sequence[FragmentMetadata],
) -> None:
    """In one commit, drop every row of `slide_ids` and add the rows of `fragments`."""
    for attempt in range(ATTEMPTS):
        table = latest()
        emptied, thinned = _without(table, inventory.slides(table).keys() & slide_ids)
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


def _without(
    table: lance.LanceDataset, slide_ids: Collection[str]
) -> tuple[list[int], list[FragmentMetadata]]:
    """The fragments that would be empty without these slides, and the others that would change."""
    emptied: list[int] = []
    thinned: list[FragmentMetadata] = []
    if slide_ids:
        where = one_of("slide_id", slide_ids)
        addresses = table.to_table(columns=[], filter=where, with_row_address=True)["_rowaddr"]
        for fragment_id in np.unique(addresses.to_numpy() >> 32).tolist():
            fragment = table.get_fragment(fragment_id)
            assert fragment is not None
            if (rest := fragment.delete(where)) is None:
                emptied.append(fragment_id)
            else:
                thinned.append(rest)
    return emptied, thinned


def require_atomic_commits(store_uri: str) -> None:
    """Refuse a storage on which two writers could both win the same version."""
    uri = f"{store_uri}/{SIDE_FOLDER}/probes/{uuid4().hex}"
    schema = pa.schema({"probe": pa.int8()})
    advice = "use a local or NFS disk, or an S3 server with conditional writes"
    try:
        table = create_table(uri, schema)
        # Without retries, Lance writes an overwrite as the very next version, or not at all.
        second_version = partial(
            lance.LanceDataset.commit,
            table,
            lance.LanceOperation.Overwrite(table.lance_schema, []),
            read_version=1,
            max_retries=0,
        )
        second_version()
        with suppress(CommitConflictError):
            second_version()
            raise InputError(f"{store_uri} lets one commit overwrite another; {advice}")
    except OSError as error:
        raise InputError(f"can't commit to {store_uri} ({error}); {advice}") from error
    finally:
        with suppress(OSError):
            remove_folder(uri)
