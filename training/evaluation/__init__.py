"""The statistics between an aggregator's scores and a number that holds on new patients."""
