"""From a slide file to uint8 RGB tiles: readers, tissue detection, tiling and stain."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
