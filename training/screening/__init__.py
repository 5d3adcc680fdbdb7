"""Asking of many targets at once which of them the tissue predicts."""
