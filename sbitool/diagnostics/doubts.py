"""Doubts of calibration that no number of pairs can settle: from training, and of the tails."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import torch

from .._messages import listed
from .._random import Stream
from ..posteriors.product import parts_of
from ..posteriors.proposals import Capped
from ..samplers.weights import effective_size, pareto_k
from .adapter import Own
from .blocks import on_host
from .checks import Check, Fault, Remark, register_check
from .evidence import Evidence

_MORE = "Run infer again with a larger budget."
_FARTHEST = 0.01
_OWNED = 3.0  # times the sd of the rest. The farthest 1% give a Student's t with 3 degrees 1.2.
# The share of its draws that the weights must be worth. Good posteriors of real data kept over a
# tenth, and one that was four times too wide a fiftieth.
THIN = 0.05
_HEAVY = 0.5  # the k-hat from which weights have no variance


def as_fault(warning: str, verdict: str = "warn", about: Collection[str] = ()) -> Fault:
    """A warning's first sentence is the fact, and the rest the advice."""
    fact, _, advice = warning.partition(". ")
    return Fault(f"{fact.rstrip('.')}.", advice or _MORE, verdict, about=about)


@register_check
class Remembered(Check):
    """What training, the rounds and sampling warned of, but for what other checks test afresh."""

    finding, needs_pairs = "calibration", False

    def __call__(self, evidence: Evidence) -> Iterator[Fault]:
        retested = ["reach", "information"] + ["settling"] * (not evidence.unsettled)
        doubts = evidence.posterior.record.doubts
        yield from (as_fault(doubts[about]) for about in doubts if about not in retested)
        yield from map(as_fault, evidence.warnings)


@register_check
class Tails(Check):
    """Whether a few draws own an sd, out where no number of pairs can test a network."""

    finding = "calibration"

    def __call__(self, evidence: Evidence) -> Iterator[Fault]:
        if evidence.draws is not None and not evidence.fixed:
            yield from owned_sds(evidence.draws, on_host(evidence.behind.theta), evidence.names)


def owned_sds(draws: np.ndarray, simulated: np.ndarray, names: list[str]) -> Iterator[Fault]:
    """By the farthest of the ``draws``, where the data cut off the prior's own heavy tails."""
    levels = [_FARTHEST / 2, 1 - _FARTHEST / 2]
    ends, before = (np.quantile(rows, levels, axis=0) for rows in (draws, simulated))
    spans, far = np.ptp(ends, axis=0), _inflation(draws, *ends)
    owned = (far > _OWNED) & (spans > 0) & (_OWNED * spans < np.ptp(before, axis=0))
    if owned.any():
        summary = (
            f"The farthest 1% of the draws of {listed(np.compress(owned, names))} raise the sd up "
            f"to {far[owned].max():.2g} times, and few simulations taught the network such tails."
        )
        yield Fault(summary, "Quote quantiles, not sds, or spend simulations in rounds.")


@register_check
class Weights(Check):
    """After rounds: whether the weights on the flow are thin, or favour stray draws."""

    finding = "calibration"

    def __call__(self, evidence: Evidence) -> Iterator[Fault | Remark]:
        posterior, draws = evidence.posterior, evidence.draws
        if draws is None or evidence.observed is None or not isinstance(posterior, Own):
            return
        if not (capped := parts_of(posterior.product, Capped)):
            return
        simulated = on_host(evidence.behind.theta)
        inflation = _inflation(draws, simulated.min(0), simulated.max(0))
        if (stray := inflation > _OWNED / 2).any():
            summary = (
                f"The weights favour some draws of {listed(np.compress(stray, evidence.names))} "
                f"beyond every recent simulation, and these raise the sd up to "
                f"{inflation.max():.2g} times."
            )
            yield Fault(summary, f"Quote quantiles, not sds. {_MORE}")
        with torch.no_grad():
            bound = capped[0].given(posterior.mended(evidence.observed))
            log_weights = bound.weighted_draws(4 * len(draws), Stream())[1][0]
        log_weights = log_weights.nan_to_num(-torch.inf)
        share = float(effective_size(log_weights)) / len(log_weights)
        yield Remark(numbers={"effective_share": share, "k_hat": (k_hat := pareto_k(log_weights))})
        if share < THIN:
            summary = (
                f"Once weighted, the flow's draws are worth {share:.1%} of their number. The flow "
                "steered the rounds, so few simulations lie where the answer does, and it may be "
                "far too wide."
            )
            yield Fault(summary, _MORE)
        if k_hat > _HEAVY:
            summary = (
                f"The weights on the flow's draws have a heavy tail (k-hat {k_hat:.2f}). So the "
                "answer reaches where the flow seldom draws, and its tails may be too thin."
            )
            yield Fault(summary, f"Quote quantiles, not sds. {_MORE}")


def _inflation(draws: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The factor by which the draws beyond these ends raise each sd."""
    return draws.std(0) / (draws.clip(low, high).std(0) + 1e-300)
