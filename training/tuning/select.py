"""From finished trials to the winning model, and the estimate of how it will do."""

from collections.abc import Mapping
from math import ceil

import numpy as np

from eigenslide.core.errors import InputError
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.data.dataset import Notes
from eigenslide.training.data.splits import leaves_hospitals_out
from eigenslide.training.evaluation.scores import Scores, with_parts
from eigenslide.training.evaluation.selection import choose_and_estimate
from eigenslide.training.evaluation.shortcuts import shortcuts
from eigenslide.training.model.lineage import lineage_of
from eigenslide.training.model.out_of_distribution import fit_detector
from eigenslide.training.model.trained import ModelSpec, TrainedModel
from eigenslide.training.tasks.base import Decision
from eigenslide.training.tasks.metrics import defined
from eigenslide.training.tuning.fits import FitCache, Trial
from eigenslide.training.tuning.results import LeaderboardRow, SearchResult, SearchSummary, Winner
from eigenslide.training.tuning.space import varied
from eigenslide.training.tuning.spec import SearchSpec

NOTABLE_LOSS = 0.02
NOTABLE_HOSPITAL_GAIN = 0.15
MIN_SHARE_OF_SMALLEST_BAG, ALWAYS_ENOUGH_TILES = 0.25, 32


def select_best(cache: FitCache, notes: Notes) -> SearchResult:
    spec, candidates = cache.spec, cache.out_of_fold()
    _note_failures(cache, notes, fatal=all(np.isnan(own).any() for own in candidates.values()))
    choice = choose_and_estimate(
        spec.task,
        list(candidates.values()),
        [configuration.race for configuration in candidates],
        spec.validated,
        spec.fit_decision,
        bootstrap=spec.bootstrap,
    )
    best, prior = list(candidates)[choice.winner], choice.decision.prior
    out_of_fold = choice.decision.apply(candidates[best], spec.validated)
    cv = Scores(
        **with_parts(choice.estimates, choice.gain),
        method=_method(spec),
        hospitals=spec.bootstrap.by_hospital(spec.task, out_of_fold),
        shortcuts=shortcuts(
            spec.task, spec.train.patients(), spec.inputs[best.features].train.sizes, prior
        ),
        bag_sizes_matched=spec.draws > 1,
    )
    _note_doubts(spec, cv, notes)
    places = list(candidates)
    rows = leaderboard(cache, {places[at]: score for at, score in choice.selection_scores.items()})
    summary = SearchSummary(
        task=spec.task.name,
        winner=Winner(
            **dict(rows[best]),
            prior=prior.describe() if prior else None,
            threshold=choice.decision.threshold,
        ),
        cv=cv,
        classes=spec.train.counts(),
        leaderboard=list(rows.values()),
        fits_run=cache.fitted,
        fits_reused=len(cache.scores) - cache.fitted,
        excluded=dict(spec.train.excluded),
        notes=notes,
    )
    return SearchResult(
        spec, summary, _model(cache, best, choice.decision), out_of_fold, candidates
    )


def _model(cache: FitCache, configuration: Configuration, decision: Decision) -> TrainedModel:
    spec, read = cache.spec, cache.spec.inputs[configuration.features]
    train = read.train
    described = ModelSpec(
        name=spec.name,
        recipe=read.features.recipe,
        target=spec.target,
        event_column=spec.event_column,
        task=spec.task,
        configuration=configuration,
        members=spec.n_folds,
        decision=decision,
        least_tiles=min(ceil(train.sizes.min() * MIN_SHARE_OF_SMALLEST_BAG), ALWAYS_ENOUGH_TILES),
        lineage=lineage_of(train, spec.folds, read.features),
        slide_type=train.slide_type,
        grouped_by_tables=train.grouped_by_tables,
    )
    weights = [cache.weights(Trial(configuration, fold)) for fold in range(spec.n_folds)]
    return TrainedModel(
        described, weights, fit_detector(train, spec.folds, read.features, seed=spec.seed)
    )


def leaderboard(
    cache: FitCache, selection_scores: Mapping[Configuration, float] | None = None
) -> dict[Configuration, LeaderboardRow]:
    """The complete configurations from the best, then those that stopped or failed.

    Without their scores, the search is still running.
    """
    stopped = "running" if selection_scores is None else "stopped early"
    selection_scores = selection_scores or {}
    space, metric = cache.spec.space, cache.spec.task.main_metric()
    several = ("features",) * (len(cache.spec.inputs) > 1)
    searched = {
        name: (*several, *varied(space, name)) for name in {each.aggregator for each in space}
    }
    rows = {}
    ranked = sorted(cache.tried(), key=cache.standing, reverse=True)
    order = [each for each in cache.tried() if each in selection_scores]
    order.sort(key=selection_scores.__getitem__, reverse=True)
    for each in dict.fromkeys([*order, *ranked]):
        unfinished = "failed" if each in cache.failures else stopped
        rows[each] = LeaderboardRow.model_validate(
            {
                **dict(each),
                "searched": searched[each.aggregator],
                "state": "complete" if each in selection_scores else unfinished,
                "reason": cache.failures.get(each, ""),
                "metric": metric,
                f"fold_{metric}s": list(map(defined, cache.fold_scores(each))),
                f"selection_{metric}": selection_scores.get(each),
            }
        )
    return rows


def _method(spec: SearchSpec) -> str:
    method = "validation split" if spec.n_folds == 1 else f"{spec.n_folds}-fold cross-validation"
    if leaves_hospitals_out(spec.train, spec.folds):
        method += " by hospital"
    elif len(set(spec.train.hospitals or ())) == 1:
        method += " within one hospital"
    return f"bias-corrected {method}"


def _note_failures(cache: FitCache, notes: Notes, *, fatal: bool) -> None:
    if first := next((each for each in cache.tried() if each in cache.failures), None):
        failed = f"{first.aggregator!r} failed, as {cache.failures[first]}"
        if fatal:
            raise InputError(f"no configuration could be fitted: {failed}; check --set")
        notes.add(f"{len(cache.failures):,} configurations are not ranked; the first, {failed}")


def _note_doubts(spec: SearchSpec, cv: Scores, notes: Notes) -> None:
    title = spec.task.main_title()
    if cv.without_prior:
        alone = cv.without_prior.main
        if alone and cv.main and cv.main < alone - NOTABLE_LOSS:
            notes.add(
                f"the prior lowers the {title} from {alone:.2f} to {cv.main:.2f}; try --prior none"
            )
    elif prior := next(filter(None, spec.rule.priors), None):
        notes.add(
            f"column {prior.column!r} adds too little to the image, so the model has no prior"
        )
    alone = None if leaves_hospitals_out(spec.train, spec.folds) else cv.shortcuts.hospital
    if alone and alone >= spec.task.chance + NOTABLE_HOSPITAL_GAIN:
        notes.add(
            f"hospital alone predicts the label with {title} {alone:.2f}, so the estimate may not "
            "hold at a new hospital; folds that keep each hospital whole give one that does"
        )
