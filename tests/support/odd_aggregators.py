"""Aggregators that a user might write, and that misbehave on request."""

import os
from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np
from scipy.special import expit

from eigenslide.core.errors import InputError
from eigenslide.core.settings import settings
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.summaries import Mean


@settings
class OddSettings:
    _: KW_ONLY
    mode: str = "fine"
    twist: int = 0


class Odd(Aggregator):
    """The difference of class means, along a random direction if `twist` isn't zero."""

    name = "odd"
    Settings = OddSettings
    grid: ClassVar = {}

    @property
    def summary(self):
        return Mean()

    def fit(self, bags, labels, *, seed, device="cpu"):
        if self.settings.mode == "raise":
            raise ZeroDivisionError("on request")
        if self.settings.mode == "late" and seed == 4:
            raise ZeroDivisionError("on request")
        if self.settings.mode == "refuse":
            raise InputError("refused on request")
        if self.settings.mode == "die":
            os._exit(1)
        rows = np.array([bag[0] for bag in bags])
        slopes = rows[labels == 1].mean(axis=0) - rows[labels == 0].mean(axis=0)
        if self.settings.twist:
            direction = np.random.default_rng(self.settings.twist).normal(size=self.width)
            slopes = direction * (direction @ slopes)
        self.slopes = slopes * (np.nan if self.settings.mode == "nan" else 1)

    def predict(self, summaries):
        positive = expit(np.array(summaries) @ self.slopes)
        return np.stack([1 - positive, positive], axis=1)

    def tile_scores(self, features, *, class_index=1):
        return features @ self.slopes

    def state(self):
        return {"slopes": self.slopes}

    def load_state(self, state):
        self.slopes = state["slopes"]


class Classical(Odd):
    """Cheap enough, by its own account, to be fitted without Ray."""

    complexity = (1,)
