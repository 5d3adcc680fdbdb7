"""The verb `encoders`."""

from eigenslide.pipelines.encoders import EncoderRecord, catalogue
from eigenslide.pipelines.settings import CatalogueSettings
from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import verb


class Catalogue(Frozen):
    encoders: list[EncoderRecord]


@verb(CatalogueSettings)
def encoders(settings: CatalogueSettings) -> Catalogue:
    """The encoders that are known by name, with their widths, licences and access."""
    return Catalogue(encoders=list(catalogue()))
