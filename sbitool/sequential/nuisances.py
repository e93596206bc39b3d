"""Rounds for the parameters of interest, where the data fix some of the others too.

Those come from their prior, cut to the interval that the observation leaves them. Within it their
weights are all equal, and outside it the posterior has no mass, so the marginal there is unchanged
(Miller et al. 2021). The weights on the parameters of interest are those of any rounds.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data import Dataset
from ..posteriors import Posterior
from ..posteriors.product import times
from ..posteriors.proposals import OnlyFor
from ..priors import BasePrior
from ..priors.marginal import FAR, Intervals, Marginal, columns_apart
from ..regression.ridge import Ridge
from .loop import Round, Steering
from .observation import Observation
from .proposals import Proposal
from .simulations import Simulations

_MARGIN = 2  # times the largest error of any pair


@dataclass(frozen=True)
class Narrowing(Observation):
    """The first round sets the intervals, as its note ``others``. Its rows outside them then go."""

    simulations: Simulations

    def steer(self, history: list[Round], seed: int) -> Steering:
        steering = super().steer(history, seed)
        posterior = steering.posterior
        if history[1:] or not posterior:
            return steering
        # A regression says nothing of an observation that is unlike the pairs.
        if "range" in posterior.record.doubts or posterior.estimator.spec.robust:
            return steering
        whole, theta = self.simulations.prior.whole, self.simulations.drawn[0]
        intervals = _intervals(posterior, whole, history[0].pairs, theta)
        return steering._replace(notes=steering.notes | {"others": intervals})

    def finish(self, history: list[Round], seed: int) -> Posterior:
        posterior = super().finish(history, seed)
        if not history[0].notes.get("others"):
            return posterior
        return posterior.changed(product=times(posterior.product, OnlyFor(posterior.own), 0))

    def _learn(
        self, history: list[Round], seed: int, steering: bool
    ) -> tuple[Posterior, Posterior, Dataset]:
        first, prior = history[0], history[-1].proposal.prior
        if isinstance(prior, Marginal) and prior.others:
            pairs = first.pairs[prior.admits(self.simulations.drawn[0])]
            inside = [replace(first, pairs=pairs, proposal=Proposal(prior))] if len(pairs) else []
            history = [*inside, *history[1:]]
        return super()._learn(history, seed, steering)


@torch.no_grad()
def _intervals(posterior: Posterior, whole: BasePrior, pairs: Dataset, theta: Tensor) -> Intervals:
    """Those that leave out most of the prior, by ridge regression on what the network reads."""
    usable = pairs.usable()
    columns = [one for one in columns_apart(whole) if whole.names[one] not in posterior.names]
    if not columns:
        return {}
    blocks = [*pairs[usable].split(256), posterior.observations(None)]
    features = torch.cat([posterior.estimator.summarise(rows).cpu() for rows in blocks]).double()
    u = whole.space.unconstrain(theta[usable])[0].cpu()[:, columns].double()
    low, high = torch.full_like(u[0], -FAR), torch.full_like(u[0], FAR)
    for values in u, theta[usable][:, columns].double():  # either may be the one that is linear
        slope, intercept, errors, _ = Ridge(features[:-1]).robust(values)
        apart = (values - features[-1] @ slope - intercept) / (_MARGIN * errors.abs().amax(0))
        low = low.maximum(u.where(apart < -1, -FAR).amax(0))
        high = high.minimum(u.where(apart > 1, FAR).amin(0))
    shares = ((low < u) & (u < high)).double().mean(0)
    return {
        whole.names[column]: [float(low[place]), float(high[place])]
        for place, column in enumerate(columns)
        if 0 < shares[place] < 0.5
    }
