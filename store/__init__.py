"""Feature sets, their recipes and bags, and the ground that every other folder stands on."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
