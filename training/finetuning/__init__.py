"""Tile classifiers that learn from patient labels, one for each fold: fine-tuned, or linear."""
