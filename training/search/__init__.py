"""Fitting every configuration on every fold, once, on Ray."""
