"""The `cohort` verb: how a clinical table is read, and how it meets a feature set."""

from collections import Counter
from collections.abc import Iterable, Sequence

from eigenslide.core.errors import some_of
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.training.cohorts.settings import CohortSettings
from eigenslide.training.data.cohort import NO_FOLD, read_cohort
from eigenslide.training.data.join import join, with_one_spelling
from eigenslide.training.tasks.covariates import Covariate


class StoreMatch(Frozen):
    """The labelled patients who have tiles in a feature set, and those who are left over."""

    features: str
    patients: int
    slides: int
    classes: dict[str, int]
    only_in_table: list[str]
    only_in_store: list[str]
    without_tiles: dict[str, str]
    copies: list[list[str]]
    slides_left_out: dict[str, str]


class CohortReport(Frozen):
    """What `cohort` read. Each dictionary of numbers counts patients."""

    table: str
    id_column: str
    target: str
    task: str
    patients: int
    classes: dict[str, int]
    labels: str
    """What `classes` leaves unsaid, such as a measurement's range."""
    positive: str | None
    covariates: dict[str, str]
    hospitals: dict[str, int]
    clinical: dict[str, int]
    splits: dict[str, int]
    folds: dict[str, int]
    excluded: dict[str, str]
    notes: list[str]
    match: StoreMatch | None


@verb(CohortSettings)
def cohort(settings: CohortSettings) -> CohortReport:
    """Show how a clinical table is read."""
    read = read_cohort(settings.table, settings)
    match = None
    if settings.features is None:
        read = with_one_spelling(read)
    else:
        from eigenslide.store.feature_store import FeatureStore

        features = FeatureStore(Workspace.of(settings).store_uri).open(settings.features)
        joined = join(
            read,
            features.slides(),
            slide_type=settings.slide_type,
            grouping=features.grouping.read(),
        )
        match = StoreMatch(
            features=settings.features,
            patients=len(joined.cohort),
            slides=sum(map(len, joined.slides.values())),
            classes=joined.cohort.counts(),
            only_in_table=list(joined.only_in_table),
            only_in_store=list(joined.only_in_store),
            without_tiles=dict(joined.without_tiles),
            copies=list(map(list, joined.copies)),
            slides_left_out=dict(joined.slides_left_out),
        )
    folds = [] if read.folds is None else read.folds.tolist()
    return CohortReport(
        table=", ".join(settings.table),
        id_column=read.id_column,
        target=settings.target,
        task=read.task.name,
        patients=len(read),
        classes=read.counts(),
        positive=read.task.facts(settings.target).get("Positive class"),
        labels=read.task.describe(read.targets),
        covariates={name: _described(name, values) for name, values in read.covariates.items()},
        hospitals=_counts(read.hospitals or ()),
        clinical=_counts(value or "unknown" for value in read.clinical or ()),
        splits=_counts(read.splits or ()),
        folds={str(fold): n for fold, n in sorted(Counter(folds).items()) if fold != NO_FOLD},
        excluded=dict(read.excluded),
        notes=list(read.notes),
        match=match,
    )


def _counts(values: Iterable[str]) -> dict[str, int]:
    return dict(Counter(values).most_common())


def _described(name: str, values: Sequence[str | None]) -> str:
    covariate = Covariate.fit(name, values)
    kinds = some_of(covariate.categories) or "numbers from {:g} to {:g}".format(*covariate.limits)
    return f"{kinds}; {values.count(None):,} missing"
