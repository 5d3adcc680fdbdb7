"""Synthetic cohorts with a class, a skewed measurement and a survival time for each patient."""

import numpy as np
from tuning_cohorts import WIDTH, write_cohort

TASKS = {
    "classification": {"target": "y"},
    "regression": {"target": "burden"},
    "survival": {"target": "os_days", "event_column": "os_event"},
}


def outcomes(risks, rng):
    event, end = rng.exponential(500 * np.exp(-risks)), rng.uniform(0, 2000, len(risks))
    return {
        "labels": (risks + rng.logistic(size=len(risks)) > 0).astype(int),
        "burden": np.exp(risks + rng.normal(size=len(risks))).round(3),
        "os_days": np.minimum(event, end).round(),
        "os_event": np.where(event <= end, "1:DECEASED", "0:LIVING"),
    }


def outcome_cohort(root, *, count=150, image=1.5, age=0.0, size=False, seed=0, **columns):
    """`image` and `age` scale what each adds to the risk. With `size`, bags grow with the risk."""
    rng = np.random.default_rng(seed)
    seen, years, hidden = rng.normal(size=(3, count))
    risks = image * seen + age * years + 3 * size * hidden
    sizes = (4 + 60 * risks.argsort().argsort() // count) if size else [6] * count
    bags = [
        rng.normal(size=(n, WIDTH)) + 2 * bool(image) * value * np.eye(WIDTH)[0]
        for n, value in zip(sizes, seen, strict=True)
    ]
    ages = np.where(rng.random(count) < 0.05, "", (60 + 10 * years).round().astype(str))
    stages = rng.choice(["I", "II", "III", "NA"], count)
    cohort = write_cohort(root, bags, **outcomes(risks, rng), age=ages, stage=stages, **columns)
    return {name: value for name, value in cohort.items() if name != "target"}
