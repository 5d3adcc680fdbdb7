"""The search for a model."""
