"""How each tried configuration fared."""

from collections.abc import Mapping

from eigenslide.training.evaluation.scores import defined
from eigenslide.training.results import Trial
from eigenslide.training.search.fits import Fit
from eigenslide.training.search.ledger import Ledger
from eigenslide.training.search.space import varied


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
