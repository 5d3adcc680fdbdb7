"""From finished fits to the winning model and its scores. Only here is the test split read."""

from collections.abc import Mapping
from math import ceil

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.training.data.cohort import NO_FOLD
from eigenslide.training.data.dataset import Notes
from eigenslide.training.data.splits import leaves_hospitals_out
from eigenslide.training.evaluation.score_files import fold_sheet, leaderboard_sheet, score_sheet
from eigenslide.training.evaluation.scores import Scores, by_hospital, defined
from eigenslide.training.evaluation.selection import Choice, choose_and_estimate
from eigenslide.training.evaluation.shortcuts import shortcuts
from eigenslide.training.model.held_out import score_held_out
from eigenslide.training.model.lineage import lineage_of, reference_of
from eigenslide.training.model.trained import ModelSpec, TrainedModel
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tuning.fits import Fit, Ledger
from eigenslide.training.tuning.results import Findings, Sheet, Trial, Winner
from eigenslide.training.tuning.space import varied
from eigenslide.training.tuning.spec import Problem

NOTABLE_AUROC_LOSS = 0.02
NOTABLE_HOSPITAL_AUROC = 0.65
LEAST_SHARE_OF_SMALLEST_BAG, ALWAYS_ENOUGH_TILES = 0.25, 32


def trials_of(ledger: Ledger, selection_aurocs: Mapping[int, float]) -> dict[int, Trial]:
    """By configuration: the complete ones from the best, then those that stopped or failed."""
    configurations = ledger.job.configurations
    searched = {a: tuple(varied(configurations, a)) for a in {c.aggregator for c in configurations}}
    tried = {fit.configuration for fit in ledger.aurocs}
    return {
        index: Trial(
            aggregator=configurations[index].aggregator,
            settings=configurations[index].settings,
            searched=searched[configurations[index].aggregator],
            state="complete"
            if index in selection_aurocs
            else "failed"
            if index in ledger.failures
            else "stopped early",
            reason=ledger.failures.get(index, ""),
            fold_aurocs=[defined(ledger.aurocs[Fit(index, f)]) for f in ledger.folds_done(index)],
            selection_auroc=selection_aurocs.get(index),
        )
        for index in sorted(tried, key=lambda index: (-selection_aurocs.get(index, -1), index))
    }


def conclude(
    problem: Problem, ledger: Ledger, settings: TuneSettings
) -> tuple[TrainedModel, Findings, dict[str, Sheet]]:
    job, seen, notes = problem.job, problem.seen, problem.notes
    complete = _complete(ledger, notes)
    choice = choose_and_estimate(
        [ledger.out_of_fold(index) for index in complete],
        [job.configurations[index].aggregator for index in complete],
        seen.patients(job.folds).take(job.folds != NO_FOLD),
        problem.rule,
        screening_folds=problem.plan.screening_folds,
        bootstraps=settings.bootstraps,
        seed=settings.seed,
    )
    best = complete[choice.winner]
    spec = ModelSpec(
        name=settings.model,
        recipe=job.features.recipe,
        target=settings.target,
        classes=seen.cohort.classes,
        configuration=job.configurations[best],
        members=job.n_folds,
        decision=choice.decision,
        least_tiles=min(ceil(seen.sizes.min() * LEAST_SHARE_OF_SMALLEST_BAG), ALWAYS_ENOUGH_TILES),
        lineage=lineage_of(seen, job),
        slide_type=seen.slide_type,
        grouped_by_tables=seen.grouped_by_tables,
    )
    weights = [ledger.weights(Fit(best, fold)) for fold in range(job.n_folds)]
    model = TrainedModel(spec, weights, reference_of(seen, job))

    trials = trials_of(ledger, dict(zip(complete, choice.selection_aurocs.tolist(), strict=True)))
    leaderboard = list(trials.values())
    sheets = {"folds": fold_sheet(seen, job.folds), "leaderboard": leaderboard_sheet(leaderboard)}
    cv, sheets["out_of_fold"] = _validation_scores(
        problem, choice, ledger.out_of_fold(best), settings
    )
    _note_harmful_prior(cv, notes)
    if choice.decision.prior is None and any(problem.rule.priors):
        column = settings.side_column or settings.prior_column
        notes.add(f"column {column!r} adds too little to the image, so the model has no prior")
    if not leaves_hospitals_out(seen, job.folds):
        _note_telling_hospital(cv, notes)
    test = None
    if len(problem.test):
        held_out = score_held_out(model, job.features, problem.test, settings, notes)
        test, sheets["test"] = held_out.scores, held_out.whole_bags
        if test.bag_sizes_matched:
            sheets["test_sub_bags"] = held_out.judged
    prior = model.prior.describe() if model.prior else None
    findings = Findings(
        winner=Winner(**dict(trials[best]), prior=prior, threshold=model.threshold),
        cv=cv,
        test=test,
        classes=seen.cohort.class_counts(),
        leaderboard=leaderboard,
        fits_run=ledger.fitted,
        fits_reused=len(ledger.aurocs) - ledger.fitted,
        excluded=dict(seen.cohort.excluded),
        notes=notes,
    )
    return model, findings, sheets


def _complete(ledger: Ledger, notes: Notes) -> list[int]:
    """The configurations that may be ranked: those with scores for every fold."""
    job = ledger.job
    complete = [
        index
        for index in range(len(job.configurations))
        if len(ledger.folds_done(index)) == job.n_folds
    ]
    if ledger.failures:
        index, reason = min(ledger.failures.items())
        failed = f"{job.configurations[index].aggregator!r} failed, as {reason}"
        if not complete:
            raise InputError(f"no configuration could be fitted: {failed}; check --set")
        notes.add(f"{len(ledger.failures):,} configurations are not ranked; the first, {failed}")
    return complete


def _validation_scores(
    problem: Problem, choice: Choice, own: Array, settings: TuneSettings
) -> tuple[Scores, Sheet]:
    job, seen, screening_folds = problem.job, problem.seen, problem.plan.screening_folds
    validated = seen.take(job.folds != NO_FOLD)
    patients, prior = validated.patients(job.folds[job.folds != NO_FOLD]), choice.decision.prior
    final, image = choice.decision.apply(own, patients)
    method = "validation split" if job.n_folds == 1 else f"{job.n_folds}-fold cross-validation"
    if leaves_hospitals_out(seen, job.folds):
        method += " by hospital"
    elif len(set(seen.cohort.hospitals or ())) == 1:
        method += " within one hospital"
    unseen = f", on the {job.n_folds - screening_folds} folds that early stopping never saw"
    scores = Scores(
        **dict(choice.estimate),
        method=f"bias-corrected {method}{unseen if screening_folds else ''}",
        without_prior=choice.estimate_without_prior if prior else None,
        hospitals=by_hospital(final, patients, bootstraps=settings.bootstraps, seed=settings.seed),
        shortcuts=shortcuts(seen.patients(), seen.sizes, prior, job.n_classes),
        bag_sizes_matched=job.draws > 1,
    )
    return scores, score_sheet(validated, final, image)


def _note_harmful_prior(cv: Scores, notes: Notes) -> None:
    alone = cv.without_prior.auroc if cv.without_prior else None
    if alone and cv.auroc and cv.auroc < alone - NOTABLE_AUROC_LOSS:
        notes.add(
            f"the prior lowers the AUROC from {alone:.2f} to {cv.auroc:.2f}; try --prior none"
        )


def _note_telling_hospital(cv: Scores, notes: Notes) -> None:
    if (alone := cv.shortcuts.hospital) and alone >= NOTABLE_HOSPITAL_AUROC:
        notes.add(
            f"hospital alone predicts the label with AUROC {alone:.2f}, so the estimate may not "
            "hold at a new hospital; folds that keep each hospital whole give one that does"
        )
