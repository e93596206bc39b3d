"""A posterior for every observation is pooled with the likelihood that it already holds.

A flow that reads that likelihood's maximum is not told its shape, which differs from row to row
where the readings are few or irregular.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .._messages import quietly
from .._random import Stream, seeded
from .._rule import Choice, winner
from ..data import Dataset
from ..likelihoods.entrywise import EntrywiseLikelihood
from ..posteriors import Posterior
from ..posteriors.proposals import pooled
from .pooling import LEAST_PAIRS, MOST_PAIRS, STAGE, capped
from .stacking import Judge

_WEIGHTS = 0.5, 0.75
_CUT = 0.02  # of the weights, so that they collapse at no row of a survey


@dataclass(frozen=True)
class Sharing:
    """Called, it pools a flow with its own likelihood, if it has one."""

    weight: float

    def __call__(self, flow: Posterior, pairs: Dataset, seed: int) -> Posterior:
        if (likelihood := _held_by(flow, pairs)) is None:
            return flow
        return flow.changed(product=pooled(capped(flow).product, likelihood, self.weight, _CUT))


def share_likelihood(
    flow: Posterior, pairs: Dataset, seed: int
) -> tuple[Posterior, Sharing | None]:
    """As ``pool_likelihoods``. Every draw then costs more, so the pool must gain a least amount."""
    held_out, likelihood = flow.record.held_out, _held_by(flow, pairs)
    if likelihood is None or held_out is None or len(held_out) < LEAST_PAIRS:
        return flow, None
    result, sharing = flow.changed(), None
    with (choice := Choice(STAGE, likelihood.kind)).trial(), quietly(), seeded(seed, flow.device):
        judge = Judge(capped(flow).product, held_out[:MOST_PAIRS], Stream(seed))
        log_ratios = judge.log_ratios(likelihood)
        scores = [judge.scores(log_ratios, weight) for weight in _WEIGHTS]
        choice.gain = max(float(one.mean()) for one in scores)
        least = torch.full_like(scores[0], likelihood.least_gain * flow.prior.dim)
        if winner([least, max(scores, key=torch.mean)]):
            sharing = Sharing(_WEIGHTS[winner(scores)])
            result = sharing(flow, pairs, seed)
            choice.used, choice.reason = True, f"stacking weight {sharing.weight}"
    result.record.choices = [*flow.record.choices, choice]
    return result, sharing


def _held_by(flow: Posterior, pairs: Dataset) -> EntrywiseLikelihood | None:
    if not EntrywiseLikelihood.suits(pairs.layout, len(pairs)):
        return None
    likelihood = EntrywiseLikelihood.within(flow.estimator, pairs.layout)
    return likelihood and likelihood.to(flow.device)
