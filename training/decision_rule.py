"""From the user's options to the priors and the operating point that a search may choose."""

from eigenslide.store.errors import InputError, some_of
from eigenslide.training.cohorts.cohort import Cohort
from eigenslide.training.cohorts.spellings import number_in, value_key
from eigenslide.training.evaluation.decision import DecisionRule
from eigenslide.training.evaluation.priors import LEFT_FACTOR, Prior, Trend
from eigenslide.training.settings import TuneSettings

MOST_PRIOR_VALUES = 200
MAX_NUMBERED_CATEGORIES = 10


def decision_rule(settings: TuneSettings, cohort: Cohort) -> DecisionRule:
    fixed = [settings.threshold is not None, settings.sensitivity is not None]
    if all(fixed):
        raise InputError("--threshold and --sensitivity both set the operating point; pass one")
    if any(fixed) and len(cohort.classes) > 2:
        raise InputError(
            f"a threshold needs two classes, but there are {some_of(cohort.classes)}; "
            "pass --positive and --negative"
        )
    return DecisionRule(_priors(settings, cohort), settings.threshold, settings.sensitivity)


def _priors(settings: TuneSettings, cohort: Cohort) -> tuple[Prior | None, ...]:
    column, sides = settings.side_column or settings.prior_column, bool(settings.side_column)
    if column is None:
        if settings.factor or set(settings.prior) - {"none"}:
            raise InputError("a prior needs a column; pass --side-column or --prior-column")
        return (None,)
    values = sorted({value for value in cohort.clinical or () if value})
    numeric = not settings.factor and _are_numbers(values, column)
    if len(values) > MOST_PRIOR_VALUES and not numeric:
        raise InputError(
            f"column {column!r} has {len(values):,} different values, and a prior takes "
            f"{MOST_PRIOR_VALUES}; add a column that groups them"
        )
    contenders = ("none", "odds", "factors")[: 3 if sides and len(cohort.classes) == 2 else 2]
    kinds = settings.prior or (("factors",) if settings.factor else contenders)
    if settings.factor and "factors" not in kinds:
        raise InputError("--factor has no effect without --prior factors; drop one of them")
    priors: list[Prior | None] = []
    for kind in dict.fromkeys(kinds):
        if kind == "factors":
            priors += _factor_priors(settings, column, values, len(cohort.classes))
        elif kind == "odds":
            trend = Trend() if numeric else None
            priors.append(Prior(kind="odds", column=column, sides=sides, trend=trend))
        else:
            priors.append(None)
    return tuple(priors)


def _are_numbers(values: list[str], column: str) -> bool:
    """A few different numbers, such as stages, are categories."""
    words = [value for value in values if number_in(value) is None]
    numeric = len(values) - len(words) > max(MAX_NUMBERED_CATEGORIES, len(words))
    if numeric and words:
        raise InputError(
            f"column {column!r} holds numbers, but also {some_of(words)}; correct or empty those"
        )
    return numeric


def _factor_priors(
    settings: TuneSettings, column: str, values: list[str], n_classes: int
) -> list[Prior]:
    if n_classes > 2:
        raise InputError("factors multiply a positive class's probability; pass --prior odds")
    spelling = {value_key(v): v for v in (("left", "right") if settings.side_column else values)}
    if unknown := [value for value in settings.factor if value_key(value) not in spelling]:
        raise InputError(
            f"--factor names {some_of(unknown)}, but column {column!r} has "
            f"{some_of(spelling.values(), most=12)}"
        )
    given = {spelling[value_key(value)]: factor for value, factor in settings.factor.items()}
    if settings.side_column:
        return [
            Prior.of_factors(
                column, {"left": LEFT_FACTOR, "right": beta} | given, sides=True, otherwise=beta
            )
            for beta in settings.beta
        ]
    if not given:
        raise InputError(f"--prior factors needs --factor VALUE=FACTOR for values of {column!r}")
    return [Prior.of_factors(column, dict.fromkeys(values, 1.0) | given, sides=False, otherwise=1)]
