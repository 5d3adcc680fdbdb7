"""Choosing the simplest configuration that no other beats by more than noise.

Within one aggregator this is the one-standard-error rule (Breiman et al. 1984), with errors of
paired differences. A more complex aggregator must win by two errors: it has had several tries
against the simpler one, and one of several often leads by a single error through luck alone.
"""

from collections.abc import Sequence

import numpy as np

from eigenslide.training.aggregators.bags import Array

ERRORS_WITHIN_AGGREGATOR = 1
ERRORS_ACROSS_AGGREGATORS = 2
_ROUNDING = 1e-9


def paired_errors(aurocs: Array) -> Array:
    """The standard error of each difference, from (configurations, bootstrap samples) AUROCs."""
    complete = aurocs[:, ~np.isnan(aurocs).any(axis=0)]
    return np.stack([np.std(complete - row, axis=1) for row in complete])


def select(aurocs: Array, errors: Array, aggregators: Sequence[str]) -> int:
    """The winner's place among configurations that are listed from the simplest."""
    names = np.array(aggregators)
    finalists = [
        _simplest_unbeaten(np.flatnonzero(names == name), aurocs, ERRORS_WITHIN_AGGREGATOR * errors)
        for name in set(aggregators)
    ]
    return _simplest_unbeaten(np.sort(finalists), aurocs, ERRORS_ACROSS_AGGREGATORS * errors)


def _simplest_unbeaten(rivals: Array, aurocs: Array, margins: Array) -> int:
    best = rivals[np.argmax(aurocs[rivals])]
    return int(
        rivals[np.argmax(aurocs[best] - aurocs[rivals] <= margins[best, rivals] + _ROUNDING)]
    )
