"""Slide jobs: a bounded queue that survives a restart, and the process that reads slides."""
