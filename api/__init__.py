"""A distributed feature store and training backend for pathology."""

import os

import lazy_loader

# Every import of eigenslide passes here first, and these libraries read their switches on import.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
