"""Bringing in features that were made elsewhere, and handing ours to other tools."""
