"""From a feature set and a clinical table to a registered model, and a number that holds."""

from eigenslide.core.locations import write_file
from eigenslide.core.settings import Workspace, verb
from eigenslide.training.registry import tracking
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tuning.executors import run_search
from eigenslide.training.tuning.fits import Ledger, ledger_folder
from eigenslide.training.tuning.results import TuneReport
from eigenslide.training.tuning.select import conclude
from eigenslide.training.tuning.spec import pose


@verb(TuneSettings)
def tune(settings: TuneSettings) -> TuneReport:
    """Search for a model over patient folds, estimate how well it does, and register it."""
    workspace = Workspace.of(settings)
    problem = pose(settings)
    ledger = Ledger(problem.job, ledger_folder(problem.job, workspace))
    experiment = tracking.open_experiment(workspace)
    features = problem.job.features
    with features.held_for(repr(settings)):
        run_search(
            problem.plan, ledger, gpus_per_fit=settings.gpus_per_fit, memory_gb=settings.memory_gb
        )
        model, findings, sheets = conclude(problem, ledger, problem.settings)
        features.pin()
    if problem.seen.grouping:
        features.grouping.write({**features.grouping.read(), **problem.seen.grouping})
    registered = tracking.record(settings, experiment, findings, sheets, model)
    model.version, report = registered.version, None
    if settings.report:
        from eigenslide.training.reports.search_report import search_report

        report = str(workspace.folder("reports") / model.name / f"version-{model.version}.html")
        write_file(report, page := search_report(problem, ledger, model, findings, sheets))
        tracking.attach_report(workspace, registered.run_id, page)
    return TuneReport(
        **dict(findings),
        **registered._asdict(),
        model=model.name,
        model_uri=f"models:/{model.name}/{model.version}",
        report=report,
    )
