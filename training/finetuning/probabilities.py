"""Tile probabilities from stored vectors, so that no network runs twice."""

from functools import partial

import numpy as np

from eigenslide.pipelines.encoders.heads import first_kept_class, heads_of, tile_probabilities
from eigenslide.store.exchange.ingest import Offer, Slide, ingest
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import short_hash
from eigenslide.store.recipe import Folds, Recipe
from eigenslide.store.records import IngestReport, SlideRecord
from eigenslide.training.wide_bags import narrowed_bag


def store_probabilities(features: FeatureSet, folds: Folds, name: str) -> IngestReport:
    """Apply each fold's head to every slide that the set `name` lacks."""
    recipe = _recipe(features.recipe, folds)
    target = FeatureStore(features.store_uri).create(name, recipe)
    blocks = features.recipe.width // features.recipe.fold_width
    classify = partial(tile_probabilities, heads=heads_of(folds), blocks=blocks)

    def read(record: SlideRecord) -> Slide:
        if not record.tiles:
            return Slide(record, np.empty((0, recipe.width)), np.empty((0, 2), np.int32))
        bag = narrowed_bag(features, [record.slide_id], classify)
        return Slide(record, bag.features, bag.coords)

    # A slide is done again when its stamp changes, and vectors may change under the source's own.
    records = [
        record.model_copy(update={"stamp": short_hash(record.digest, record.tiles)})
        for record in features.slides()
        if record.state != "failed"
    ]
    known = {record.slide_id: record for record in target.slides()}
    return ingest(Offer(recipe, records, read), target, known, may_move=True)


def _recipe(source: Recipe, folds: Folds) -> Recipe:
    n_classes = len(folds.classes)
    return Recipe(
        width=folds.count * (n_classes - first_kept_class(n_classes)),
        tiling=source.tiling,
        encoding=source.encoding and source.encoding.model_copy(update={"folds": folds}),
        imported=source.imported,
        holds="probabilities",
        probe=None if source.encoding else folds,
    )
