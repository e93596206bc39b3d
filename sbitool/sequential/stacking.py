"""How well a pool of the flow and a likelihood predicts held-out theta."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._random import Stream
from .._rule import Choice, winner
from ..data import Dataset
from ..estimators import Factor
from ..likelihoods.base import Likelihood, Setting
from ..posteriors.failures import chance_in
from ..posteriors.prior_factors import PriorDensity
from ..posteriors.product import Product, parts_of
from ..posteriors.proposals import Capped
from ..samplers.weights import effective_size

_POINTS, _ENTRIES = 20_000, 3_000_000  # the most, over all pairs
_LEAST_PAIRS, _LEAST_PER_PAIR, _MOST_PER_PAIR = 200, 8, 256
_WORST = -10.0  # nats, so that one wild pair does not decide
_IMPOSSIBLE = -1e9


@dataclass
class Entrant:
    """A fit of a ``candidate``, with the ``setting`` for another and the judge's ``log_ratios``."""

    candidate: type[Likelihood]
    choice: Choice
    setting: Setting
    factor: Factor
    log_ratios: Tensor


class Pool(NamedTuple):
    """The ``members`` share the ``weight`` evenly. With none, it is the flow alone."""

    members: list[Entrant]
    weight: float
    scores: Tensor


class Judge:
    """Stacking by the log score (Yao et al. 2018), for the logarithmic pool of ``product``.

    Each true theta of ``held_out`` competes with the flow's own draws for its x. That needs no
    normaliser, and a likelihood that is wrong where the flow has mass loses for it.
    """

    @torch.no_grad()
    def __init__(self, product: Factor, held_out: Dataset, stream: Stream) -> None:
        capped = parts_of(product, Capped)[0]
        held_out = held_out[: max(_ENTRIES // (_LEAST_PER_PAIR * held_out.entries), _LEAST_PAIRS)]
        self.flow, self.correction, self.held_out = capped.flow, capped.correction, held_out
        joint = [PriorDensity(self.correction.prior), *chance_in(product)]
        # Times a likelihood, this is the ratio of that one's posterior to the flow's.
        self.rest = Product([*joint, self.flow, self.correction], [1] * len(joint) + [-1, -1])
        points = min(_POINTS, _ENTRIES // held_out.entries) // len(held_out)
        rivals = min(max(points, _LEAST_PER_PAIR), _MOST_PER_PAIR) - 1
        truths = self.flow.unbounded(held_out.theta, stream)[0][:, None]
        self.u = torch.cat([truths, self.flow.given(held_out).weighted_draws(rivals, stream)[0]], 1)
        self.log_rest = self.rest.given(held_out).log_density(self.u)

    @torch.no_grad()
    def log_ratios(self, likelihood: Factor) -> Tensor:
        """``(n, r)``: of the likelihood's posterior to the flow's, with the true theta first."""
        values = likelihood.given(self.held_out).log_density(self.u)
        if not values[:, 0].isfinite().any():
            raise ValueError("Its log-density is not finite at any held-out pair.")
        return _finite(values + self.log_rest)

    def scores(self, log_ratios: Tensor, weight: float) -> Tensor:
        """``(n,)`` on the host: each pair's gain over the flow alone, in nats."""
        gains = (weight * log_ratios).log_softmax(1)[:, 0] + math.log(log_ratios.shape[1])
        return gains.clamp(min=_WORST).cpu()

    def gain(self, entrant: Entrant) -> float:
        """At its best weight."""
        weights = entrant.candidate.stacking_weights
        return max(float(self.scores(entrant.log_ratios, weight).mean()) for weight in weights)

    def pools(self, entrants: list[Entrant]) -> list[Pool]:
        """All the options, the simplest first: one model is simpler than a pool of several.

        Simulations cannot show what data do that break the model. A likelihood then still weighs
        them as the exact one would, so among near equals it comes before the flow.
        """
        sharing = (one for one in entrants if one.candidate.stacking_weights[1:])
        helpful = [one for one in sharing if one.choice.gain > 0]
        single: list[Pool] = []
        mixed: list[Pool] = []
        for team in [[one] for one in entrants] + [helpful] * (len(helpful) > 1):
            log_ratios = torch.stack([one.log_ratios for one in team]).mean(0)
            for weight in (weights := team[0].candidate.stacking_weights):
                pool = Pool(team, weight, self.scores(log_ratios, weight))
                (single if len(team) == 1 and weight == max(weights) else mixed).append(pool)
        return [*single, Pool([], 0.0, torch.zeros(len(self.held_out))), *mixed]

    def best(self, entrants: list[Entrant]) -> Pool:
        pools = self.pools(entrants)
        return pools[winner([one.scores for one in pools])]

    @torch.no_grad()
    def compare(
        self, likelihood: Factor, weight: float, observed: Dataset, count: int, stream: Stream
    ) -> tuple[float, Tensor]:
        """At one observation: what ``count`` draws of the flow are worth to the pool, and by how
        many sds the flow's and the likelihood's posteriors differ in each parameter."""
        u = self.flow.given(observed).weighted_draws(count, stream)[0].nan_to_num()
        ratio = likelihood.given(observed).log_density(u) + self.rest.given(observed).log_density(u)
        powers = u.new_tensor([[0.0], [1.0], [weight]])
        log_weights = _finite(self.correction.log_density(u) + powers * _finite(ratio))
        weights, sizes, u = log_weights[:2].softmax(1), effective_size(log_weights), u[0]
        means = weights @ u
        variances = (weights[:, None] @ (u - means[:, None]).square())[:, 0]
        gap = (means[0] - means[1]).abs() / variances.amax(0).sqrt()
        # The mean of a few effective draws is itself uncertain.
        return float(sizes[2]), (gap - 2 / sizes[:2].min().sqrt()).nan_to_num().cpu()


def _finite(values: Tensor) -> Tensor:
    return values.float().nan_to_num(_IMPOSSIBLE, _IMPOSSIBLE, _IMPOSSIBLE)
