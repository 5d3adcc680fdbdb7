"""From a feature set and a clinical table to a registered model, and a number that holds."""

from dataclasses import asdict

from eigenslide.core.locations import write_file
from eigenslide.core.settings import Workspace, verb
from eigenslide.training.data.dataset import Dataset, Notes
from eigenslide.training.model.held_out import score_held_out
from eigenslide.training.registry.tracking import attach_report, open_experiment, record_search
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tuning.executors import run_search
from eigenslide.training.tuning.fits import FitCache
from eigenslide.training.tuning.results import SearchResult, TuneReport
from eigenslide.training.tuning.select import select_best
from eigenslide.training.tuning.spec import SearchSpec, build_spec


@verb(TuneSettings)
def tune(settings: TuneSettings) -> TuneReport:
    """Search for a model over patient folds, estimate how well it does, and register it."""
    return search_and_register(settings)[0]


def search_and_register(settings: TuneSettings) -> tuple[TuneReport, SearchResult]:
    workspace, notes = Workspace.of(settings), Notes()
    spec, test = build_spec(settings, notes)
    experiment = open_experiment(workspace)
    with spec.features.held_for(repr(settings)):
        result = search(spec, test, FitCache(spec, workspace), notes)
        spec.features.pin()
    if spec.train.grouping:
        spec.features.grouping.write({**spec.features.grouping.read(), **spec.train.grouping})
    registered = record_search(workspace, experiment, result, asdict(settings))
    result.model.version, report = registered.version, None
    if settings.report:
        from eigenslide.training.reports.search_report import search_report

        report = str(workspace.folder("reports") / spec.name / f"version-{registered.version}.html")
        write_file(report, page := search_report(result))
        attach_report(workspace, registered.run_id, page)
    return TuneReport(
        **dict(result.summary),
        **registered._asdict(),
        model=spec.name,
        model_uri=f"models:/{spec.name}/{registered.version}",
        report=report,
    ), result


def search(spec: SearchSpec, test: Dataset, cache: FitCache, notes: Notes) -> SearchResult:
    """The test split is read only once the model is final."""
    strategy = run_search(spec, cache)
    result = select_best(cache, notes, screening_folds=strategy.screening_folds)
    if not len(test):
        return result
    held_out = score_held_out(
        result.model, spec.features, test, notes, bag_size=spec.bag_size, bootstrap=spec.bootstrap
    )
    return result.with_test(held_out, notes)
