"""Opening and creating Lance tables, on disk or on S3."""

from typing import Final

import lance
import pyarrow as pa

from eigenslide.core.errors import outage
from eigenslide.core.locations import storage_options

# Pinned, so that a newer Lance writes what every reader of the store can still open.
LANCE_FILE_VERSION: Final = "2.1"


def open_table(uri: str) -> lance.LanceDataset | None:
    """The table's latest version, or None if there is no table."""
    try:
        return lance.dataset(uri, storage_options=storage_options(uri))
    except ValueError as error:
        # Lance raises the same class for an absent table and for a storage that doesn't answer.
        if "was not found" in str(error):
            return None
        raise outage(f"can't open {uri}", error) from error


def create_table(uri: str, schema: pa.Schema) -> lance.LanceDataset:
    """The table at `uri`, made empty unless it exists or another process makes it first."""
    if (table := open_table(uri)) is not None:
        return table
    try:
        return lance.write_dataset(
            schema.empty_table(),
            uri,
            data_storage_version=LANCE_FILE_VERSION,
            storage_options=storage_options(uri),
        )
    except OSError:
        if (table := open_table(uri)) is None:
            raise
        return table
