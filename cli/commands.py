"""The commands. Verbs and their displays are named, not imported, so that `--help` is quick."""

from dataclasses import dataclass
from typing import Any

from eigenslide.pipelines.settings import CatalogueSettings, EmbedSettings
from eigenslide.serving.settings import HeatmapSettings, PredictSettings, ServeSettings
from eigenslide.store.exchange.settings import ExportSettings, ImportSettings
from eigenslide.store.upkeep import settings as upkeep
from eigenslide.training.cohorts.settings import CohortSettings
from eigenslide.training.finetuning.settings import FinetuneSettings, ProbeSettings
from eigenslide.training.registry import settings as versions
from eigenslide.training.reproduce.settings import CimilCrcSettings, Idh1Settings, MagSettings
from eigenslide.training.settings import (
    CompareSettings,
    EvaluateSettings,
    ScreenSettings,
    TuneSettings,
)
from eigenslide.training.study.settings import (
    CheckSettings,
    DemoSettings,
    InitSettings,
    RunSettings,
)


@dataclass(frozen=True)
class Command:
    name: str
    settings: Any
    function: str
    """The verb's name in the `eigenslide` namespace."""
    display: str
    """A module of this folder, and the function in it that shows the verb's result."""
    keeps_log: bool = False
    """Whether its messages are events, each of which counts, rather than notes to be said once."""

    @property
    def verb(self) -> str:
        return f"eigenslide:{self.function}"

    @property
    def show(self) -> str:
        return f"eigenslide.cli.{self.display}"


GROUPS = {
    "": "A distributed feature store and training backend for pathology.",
    "models": "Compare, promote and export the registered models.",
    "reproduce": "Run a paper's protocol, and show our figures beside the published ones.",
    "store": "Inspect, search and look after the feature store.",
}

COMMANDS = [
    Command("demo", DemoSettings, "demo", "show_models:show_demo"),
    Command("init", InitSettings, "init", "show_models:show_init"),
    Command("check", CheckSettings, "check", "show_models:show_check"),
    Command("run", RunSettings, "run", "show_models:show_run"),
    Command("encoders", CatalogueSettings, "encoders", "show_data:show_encoders"),
    Command("embed", EmbedSettings, "embed", "show_data:show_embed"),
    Command("import", ImportSettings, "import_features", "show_data:show_ingest"),
    Command("export", ExportSettings, "export_features", "show_data:show_export"),
    Command("cohort", CohortSettings, "cohort", "show_data:show_cohort"),
    Command("finetune", FinetuneSettings, "finetune", "show_models:show_finetune"),
    Command("probe", ProbeSettings, "probe", "show_models:show_probe"),
    Command("tune", TuneSettings, "tune", "show_models:show_tune"),
    Command("screen", ScreenSettings, "screen", "show_models:show_screen"),
    Command("evaluate", EvaluateSettings, "evaluate", "show_models:show_evaluation"),
    Command("compare", CompareSettings, "compare", "show_models:show_comparison"),
    Command("predict", PredictSettings, "predict", "show_models:show_predictions"),
    Command("heatmap", HeatmapSettings, "heatmap", "show_models:show_heatmaps"),
    Command("serve", ServeSettings, "serve", "show_models:show_served", keeps_log=True),
    Command("models list", versions.ListSettings, "models_list", "show_models:show_versions"),
    Command(
        "models promote", versions.PromoteSettings, "models_promote", "show_models:show_promotion"
    ),
    Command(
        "models rollback",
        versions.RollbackSettings,
        "models_rollback",
        "show_models:show_promotion",
    ),
    Command("models export", versions.ExportSettings, "models_export", "show_models:show_exported"),
    Command("reproduce idh1", Idh1Settings, "reproduce_idh1", "show_models:show_reproduction"),
    Command(
        "reproduce cimil-crc",
        CimilCrcSettings,
        "reproduce_cimil_crc",
        "show_models:show_reproduction",
    ),
    Command("reproduce mag", MagSettings, "reproduce_mag", "show_models:show_reproduction"),
    Command("store list", upkeep.ListSettings, "store_list", "show_data:show_listing"),
    Command("store status", upkeep.StatusSettings, "store_status", "show_data:show_status"),
    Command("store report", upkeep.ReportSettings, "store_report", "show_data:show_report"),
    Command("store verify", upkeep.VerifySettings, "store_verify", "show_data:show_verification"),
    Command("store search", upkeep.SearchSettings, "store_search", "show_data:show_matches"),
    Command("store tag", upkeep.TagSettings, "store_tag", "show_data:show_tags"),
    Command(
        "store reassign", upkeep.ReassignSettings, "store_reassign", "show_data:show_reassigned"
    ),
    Command("store delete", upkeep.DeleteSettings, "store_delete", "show_data:show_deleted"),
    Command("store clean", upkeep.CleanSettings, "store_clean", "show_data:show_cleaned"),
]
