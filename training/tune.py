"""From a feature set and a clinical table to a registered model, and a number that holds."""

from eigenslide.store.settings import verb
from eigenslide.store.workspace import Workspace
from eigenslide.training import tracking
from eigenslide.training.conclusion import conclude
from eigenslide.training.problem import pose
from eigenslide.training.results import TuneReport
from eigenslide.training.search.ledger import Ledger, ledger_folder
from eigenslide.training.search.run import run_search
from eigenslide.training.settings import TuneSettings


@verb(TuneSettings)
def tune(settings: TuneSettings) -> TuneReport:
    """Search for a model over patient folds, estimate how well it does, and register it."""
    workspace = Workspace.of(settings)
    problem = pose(settings)
    ledger = Ledger(problem.job, ledger_folder(problem.job, workspace))
    experiment = tracking.open_experiment(workspace)
    run_search(
        problem.plan, ledger, gpus_per_fit=settings.gpus_per_fit, memory_gb=settings.memory_gb
    )
    model, findings, sheets = conclude(problem, ledger, problem.settings)
    registered = tracking.record(settings, experiment, findings, sheets, model)
    uri = f"models:/{model.name}/{registered.version}"
    return TuneReport(**dict(findings), **registered._asdict(), model=model.name, model_uri=uri)
