"""Listing, promoting and exporting the versions in the registry."""
