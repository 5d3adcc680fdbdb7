"""Erasing patients from all that a workspace holds beside its store."""
