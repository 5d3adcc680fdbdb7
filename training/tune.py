"""From a feature set and a clinical table to a registered model, and a number that holds."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict

from eigenslide.core.locations import write_file
from eigenslide.core.settings import Workspace, verb
from eigenslide.training.data.dataset import Dataset, Notes
from eigenslide.training.model.held_out import score_held_out
from eigenslide.training.registry.live_run import live_run
from eigenslide.training.registry.tracking import SearchProgress, attach, record_search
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
    spec, tests = build_spec(settings, notes)
    cache, parameters = FitCache(spec, workspace), asdict(settings)
    parameters["feature_sets"] = parameters.pop("features")
    with live_run(workspace, spec.name, parameters, progress := SearchProgress(cache)) as run:
        with ExitStack() as stack:
            for each in spec.inputs.values():
                stack.enter_context(each.features.held_for(repr(settings)))
            result = search(spec, tests, cache, notes)
            result.input.features.pin()
        progress.end()
        for each in spec.inputs.values():
            if each.train.grouping:
                grouping = each.features.grouping
                grouping.write({**grouping.read(), **each.train.grouping})
        registered = record_search(run, result)
        result.model.version, report = registered.version, None
        if settings.report:
            from eigenslide.training.reports.search_report import search_report

            folder = workspace.folder("reports") / spec.name
            report = str(folder / f"version-{registered.version}.html")
            write_file(report, page := search_report(result))
            attach(run, {"report.html": page})
    return TuneReport(
        **dict(result.summary),
        **registered._asdict(),
        model=spec.name,
        model_uri=f"models:/{spec.name}/{registered.version}",
        report=report,
    ), result


def search(
    spec: SearchSpec, tests: Mapping[str, Dataset], cache: FitCache, notes: Notes
) -> SearchResult:
    """The test split is read only once the model is final."""
    run_search(spec, cache)
    result = select_best(cache, notes)
    features = result.input.features
    if not len(test := tests[features.name]):
        return result
    held_out = score_held_out(
        result.model, features, test, notes, bag_size=spec.bag_size, bootstrap=spec.bootstrap
    )
    return result.with_test(held_out, notes)
