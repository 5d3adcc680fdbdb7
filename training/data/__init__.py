"""Labelled patients, their folds and their bags."""
