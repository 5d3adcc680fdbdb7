"""From the values in a target column to classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.tables import is_missing
from eigenslide.training.cohorts.settings import TargetSettings
from eigenslide.training.cohorts.spellings import natural_order, usual_spellings, value_key

MAX_NUMERIC_CLASSES = 20

_POSITIVE = re.compile(
    r"1|yes|msi( ?h| high|mut)?|d ?mmr|mmr ?d|.*\+"
    r"|(.* )?(pos|positive|mut|mutant|mutated|mutation|driver|present|high|deficient|unstable"
    r"|amplified|methylated|hypermutated|tumou?r|cancer|malignant|abnormal)( tissue)?"
)
# MSI-L counts as stable, as in the revised Bethesda guidelines.
_NEGATIVE = re.compile(
    r"0|no|mss|msi( ?l| low)|p ?mmr|mmr ?p|.*-|nodriver"
    r"|(.* )?(neg|negative|wt|wild ?type|absent|low|proficient|stable|unmethylated|normal"
    r"|benign|control)( tissue)?"
)
_NEGATED = re.compile(r"(?:non ?|not? )(.*)")


class Labelling(NamedTuple):
    class_of: dict[str, str | None]
    """For each distinct cell, its class. None leaves the patient out."""
    classes: tuple[str, ...]
    """The negative and the positive class, if the user's options settle them."""
    notes: list[str]


def read_classes(cells: Sequence[str], settings: TargetSettings) -> Labelling:
    """Settle what each cell of the target column means."""
    relabelled = _relabelling(settings, cells)
    kept = {value_key(value) for value in (*settings.positive, *settings.negative)}
    present = {value_key(cell) for cell in set(cells) if not is_missing(cell)}
    # "-" is a class beside "+", and so is "none" where there would be no second class without it.
    kept |= {"-"} if "+" in present else {"none"} if len(present) == 1 else set()
    values = {
        cell: relabelled.get(key, cell if key in kept or not is_missing(cell) else "")
        for cell in set(cells)
        for key in [value_key(cell)]
    }
    usual = usual_spellings(values[cell] for cell in cells)
    labels = {cell: usual[value] or None for cell, value in values.items()}
    found = sorted({label for label in labels.values() if label}, key=natural_order)
    _check_categorical(found, settings.target)
    if not settings.positive and not settings.negative:
        return Labelling(labels, (), [])
    negative, positive = _two_groups(found, settings)
    pooled = {value: " or ".join(group) for group in (negative, positive) for value in group}
    notes = []
    if len(negative) > 1 and not settings.negative:
        notes.append(
            f"{some_of(negative)} are pooled as the negative class; "
            "to keep only some of them, pass --negative"
        )
    class_of = {cell: pooled.get(label or "") for cell, label in labels.items()}
    return Labelling(class_of, (" or ".join(negative), " or ".join(positive)), notes)


def _relabelling(settings: TargetSettings, cells: Sequence[str]) -> dict[str, str]:
    rules = {}
    for rule in settings.relabel:
        value, equals, name = rule.rpartition("=")
        if not equals:
            raise InputError(f"--relabel {rule!r} has no '='; write VALUE=CLASS or VALUE=")
        _named(sorted(set(cells)), [value], settings.target)
        rules[value_key(value)] = name
    return rules


def _check_categorical(found: Sequence[str], target: str) -> None:
    numbers = sum(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", v, re.I) is not None for v in found)
    if numbers > MAX_NUMERIC_CLASSES:
        raise InputError(
            f"column {target!r} holds {numbers:,} different numbers, which are measurements "
            "rather than classes; pass --task regression, or add a column that groups them"
        )


def _named(found: Sequence[str], values: Sequence[str], target: str) -> list[str]:
    """The values of the column that the user named."""
    keys = {value_key(value) for value in found}
    if absent := [value for value in values if value_key(value) not in keys]:
        raise InputError(
            f"column {target!r} has no value {some_of(absent)}; it has {some_of(found, most=12)}"
        )
    return [value for value in found if value_key(value) in set(map(value_key, values))]


def _two_groups(found: list[str], settings: TargetSettings) -> tuple[list[str], list[str]]:
    """The negative and the positive values. Unnamed ones are pooled only if plainly negative."""
    positive = _named(found, settings.positive, settings.target)
    negative = _named(found, settings.negative, settings.target)
    if both := [value for value in positive if value in negative]:
        raise InputError(f"{some_of(both)} can't be both --positive and --negative")
    rest = [value for value in found if value not in positive + negative]
    if not rest and not (positive and negative):
        raise InputError(
            f"column {settings.target!r} has only {some_of(found)}; no second class is left"
        )
    plainly_negative = all(_is_plainly_negative(value, positive) for value in rest)
    if len(rest) > 1 and not (positive and (negative or plainly_negative)):
        named, other = ("positive", "negative") if positive else ("negative", "positive")
        raise InputError(
            f"column {settings.target!r} has {some_of(rest, most=12)} beside the {named} "
            f"{some_of(positive or negative)}; name the {other} ones with --{other} "
            f"(the others are left out), or omit --{named} to keep every class"
        )
    return negative or rest, positive or rest


def _is_plainly_negative(value: str, positive: Sequence[str]) -> bool:
    """`non-MSI` is. `not sequenced` isn't, and nor is -1, which beside 0 often means unknown."""
    key = value_key(value)
    if negated := _NEGATED.fullmatch(key):
        denied = negated[1]
        return key == "none" or denied in map(value_key, positive) or _polarity(denied) > 0
    return _NEGATIVE.fullmatch(key) is not None


def _polarity(value: str) -> int:
    """Which of two classes a name suggests: 1 for the positive, -1 for the negative, else 0."""
    key = value_key(value)
    if key == "-1" or _NEGATIVE.fullmatch(key) or _NEGATED.fullmatch(key):
        return -1
    return 1 if _POSITIVE.fullmatch(key) else 0


def order_classes(
    labels: Collection[str], *, training_labels: Collection[str], positive: str | None, target: str
) -> tuple[tuple[str, ...], list[str]]:
    """The classes, with the positive one last, and notes on the choice. Test labels have no say."""
    names = sorted(set(labels), key=natural_order)
    if len(names) < 2:
        has = f"only the class {names[0]!r}" if names else "no labels"
        raise InputError(f"column {target!r} has {has}; a target needs at least two classes")
    if len(names) > 2:
        note = f"{len(names)} classes are kept apart; for two, pass --positive and --negative"
        return tuple(names), [note]
    if positive is not None:
        return tuple(sorted(names, key=lambda name: name == positive)), []
    counts = Counter(training_labels)
    other, chosen = sorted(names, key=lambda name: (_polarity(name), -counts[name]))
    if _polarity(other) != _polarity(chosen):
        why = "going by the names"
    else:
        why = "being the rarer" if counts[chosen] < counts[other] else "coming last of two equals"
    return (other, chosen), [f"{chosen!r} is the positive class, {why}; --positive changes that"]
