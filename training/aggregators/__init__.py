"""Aggregators turn a patient's bag of tile vectors into scores."""
