"""``check``: one pass over the pairs, and a verdict in plain words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from .._messages import check_count
from .._options import MOST_ROWS
from .._random import Stream, draw_seed, seeded
from .._tensors import Array
from .._threads import one_thread
from .._torch_settings import own_settings
from ..posteriors import Posterior

# These register the checks, in the order in which their words are told.
from . import (  # noqa: F401
    calibration,
    doubts,
    exact,
    forecasts,
    information,
    limits,
    models,
    observation,
    rival,
    sources,
)
from .adapter import adapt, unchecked
from .checks import findings_of
from .evidence import Evidence
from .findings import Report
from .own_statistics import Statistic, check_statistics
from .pairs import prepare_pairs
from .ranks import as_curve
from .trials import sets_of_trials


@own_settings
@one_thread()
def check(
    posterior: object,
    theta: Array = None,
    x: Array = None,
    *,
    context: Array = None,
    observed: Array = None,
    observed_context: Array = None,
    trials: Array = None,
    proposal: object = None,
    simulator: sources.Simulating | None = None,
    budget: int = sources.AMPLE_PAIRS,
    statistics: Mapping[str, Statistic] | None = None,
    seed: int | None = None,
    show_progress_bars: bool = True,
) -> Report:
    """Judge whether a posterior is calibrated, uses what the data hold, and suits the observation.

    Args:
        posterior: Anything with ``sample_batched(sample_shape, x)``, from any toolkit.
            Its ``log_prob_batched`` is used where there is one. Or what ``compare_models``
            returns, which is judged on its own held-out simulations.
        theta: True parameters that training never saw, ``(n, d)``. By default those of the
            validation pairs, which a freshly trained posterior keeps. If those are fewer than
            100, all its pairs are judged, by cross-validation.
        x: The data simulated from them: ``(n, *event)``, a list of arrays of unequal length, or a
            dict of such parts.
        context: What was known of each pair. Fresh simulations take its rows at random.
        observed: One observation or many. By default the posterior's default one, if it has one.
        observed_context: What is known of the observations.
        trials: In place of ``observed``: ``(t, *event)`` that share one theta. The pairs are then
            sets of that size, and x may be ``(n, t, *event)``. Without x, ``context`` is theirs.
        proposal: What ``theta`` was drawn from, if not the prior. The verdict is then local:
            draws are weighted by proposal over prior before they are ranked.
        simulator: Runs fresh pairs, drawn from ``proposal`` or else as training's were.
        budget: The most of those, or of sets of trials.
        statistics: Functions by name, each from ``(n, *event)`` to ``(n,)``, in which to compare
            the observation with the simulations. They get a tensor, or failing that an array.
        seed: Decides the result, and leaves the global generators as they were.
        show_progress_bars: Whether long work shows its progress.

    Returns:
        A report. Print it, index it by finding, or ``save`` it as a page.
    """
    budget, statistics = check_count("budget", budget, most=MOST_ROWS), check_statistics(statistics)
    judged = models.Models(posterior) if models.is_comparison(posterior) else adapt(posterior)
    stream, show, pairs = Stream(seed), show_progress_bars, None
    seed = stream.seed()
    if trials is not None or (observed is None and getattr(posterior, "trials", 0) is True):
        if observed is not None or not isinstance(posterior, Posterior):
            raise ValueError("trials= takes the place of observed=, for this package's posteriors.")
        if x is None and observed_context is None:
            context, observed_context = None, context
        whole = posterior if trials is None else posterior.with_trials(trials, observed_context)
        source = (theta, x, context), proposal, simulator, budget
        found = sets_of_trials(unchecked(whole), *source, stream, show)
        report = _report(Evidence(*found, whole.observed, statistics, x is None, show), seed)
        return replace(report, posterior=whole, trials=True)
    observed = getattr(posterior, "default_x", None) if observed is None else observed
    if observed is None and (statistics or observed_context is not None):
        unused = "statistics" if statistics else "observed_context"
        raise ValueError(f"{unused}= is about an observation, but there is none; pass observed=.")
    brought, rows = any(one is not None for one in (theta, x, context, proposal, simulator)), None
    if observed is not None and judged.layout:  # before any simulation or training
        rows = judged.observations(observed, observed_context, judged.layout)
    if not judged.needs_pairs(rows, brought):
        notes = ["It answers for one observation only, so no pairs were used."] * brought
        return _report(Evidence(judged, None, rows, statistics, show=show, notes=notes), seed)
    if theta is not None or x is not None:
        pairs = prepare_pairs(judged, theta, x, context, proposal)
    if simulator is not None:
        fresh = simulator, budget, pairs, context, proposal
        pairs = sources.fresh_pairs(judged, *fresh, stream, show)
    elif not brought:
        pairs = sources.cross_validated(judged, stream, show)
    pairs = (pairs or prepare_pairs(judged, None, None, context, proposal)).independent()
    if observed is not None and rows is None:
        rows = judged.observations(observed, observed_context, pairs.data.layout)
    return _report(Evidence(judged, pairs, rows, statistics, x is None, show), seed)


@own_settings
def check_folds(
    posterior: Posterior,
    fits: list[tuple[Posterior, Array, Array, Array]],
    *,
    observed: Array = None,
    observed_context: Array = None,
    seed: int | None = None,
) -> Report:
    """``check`` by cross-validation: each fit comes with the theta, x and context it left out."""
    if posterior.trials:  # single trials cannot pass, so one fold says all that they can
        fit, theta, x, context = fits[0]
        fit = fit.changed(observed=posterior.observed, trials=True)
        return replace(check(fit, theta, x, context=context, seed=seed), posterior=posterior)
    whole = adapt(posterior)
    folds = [(fit, prepare_pairs(adapt(fit), *rows).data) for fit, *rows in fits]
    pairs = sources.by_folds(folds).independent()
    if observed is not None:
        observed = whole.observations(observed, observed_context, pairs.data.layout)
    return _report(Evidence(whole, pairs, observed, own_pairs=False, may_train=False), seed)


def _report(evidence: Evidence, seed: int | None) -> Report:
    with seeded(seed, evidence.posterior.device):
        findings, page_seed = findings_of(evidence), draw_seed()
        ranks, curve, examples = torch.empty(0, len(evidence.names)), None, torch.empty(0)
        if evidence.given is not None:
            ranks, curve = evidence.block.ranks, as_curve(evidence.block.levels)
            examples = evidence.block.values[:, : observation.EXAMPLES].cpu().clone()
    page = evidence.observed, page_seed, examples, evidence.pictures, evidence.figures
    posterior = evidence.posterior.original
    return Report(findings, evidence.names, evidence.notes, ranks, curve, posterior, *page)
