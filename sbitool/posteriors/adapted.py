"""A pool that may be far narrower than its flow, drawn by adaptive importance sampling."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from .._random import Stream
from .._threads import one_thread
from ..data import Dataset
from ..estimators import Bound, Factor, register
from ..samplers.importance import LEAST_EFFICIENCY, fit_proposal
from ..samplers.students import StudentMixture
from ..samplers.weights import efficiency
from .mixture import Mixture
from .product import parts_of, with_replaced
from .proposals import Capped


@register
class Adapted(Capped):
    """Each observation gets a mixture, moved by degrees from the rounds' proposals to the pool.

    Where the pool is too curved for that, the flow gives a share of the draws. The mixture's heavy
    tails bound the weights, so they need no ceiling.
    """

    kind = "undrawn product"  # its name in saved files

    def given(self, observed: Dataset) -> Bound:
        bound, device = [factor.given(observed) for factor in self.factors], self.bijection.device
        flow, terms = bound[0], [one for one in zip(bound, self.powers, strict=True) if one[1]]

        def placed(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).float().to(device)

        def log_density(u: Tensor) -> Tensor:
            return sum((power * one.log_density(u).to(u) for one, power in terms), u.new_zeros(()))

        @torch.no_grad()
        def scores(points: np.ndarray) -> np.ndarray:
            return _host(log_density(placed(points)).nan_to_num(-1e30, -1e30, -1e30))

        @cache
        @one_thread()
        def proposals() -> tuple[StudentMixture, float]:
            """The mixture, and the share of the draws that the flow gives beside it."""
            dim, start = self.bijection.dim, _widened(self.correction.mixture, len(observed))
            shape, stream = (len(observed), 600 + 100 * dim, dim), Stream(0)
            fitted = fit_proposal(scores, shape, stream.numpy, start=start)
            if (own := fitted.efficiency.min()) >= LEAST_EFFICIENCY:
                return fitted.proposal, 0.0
            u = flow.weighted_draws(shape[1], stream)[0]
            theirs = efficiency(scores(_host(u)) - _host(flow.log_density(u))).min()
            return fitted.proposal, float(theirs / (own + theirs))

        @torch.no_grad()
        def propose(count: int, stream: Stream) -> tuple[Tensor, Tensor]:
            mixture, share = proposals()
            borrowed = int(share * count)
            points, log_q = mixture.sample(count - borrowed, stream.numpy)
            if borrowed:  # the balance heuristic of Veach and Guibas (1995)
                points = np.concatenate(
                    [points, _host(flow.weighted_draws(borrowed, stream)[0])], 1
                )
                log_q = np.logaddexp(
                    mixture.log_prob(points) + np.log1p(-borrowed / count),
                    _host(flow.log_density(placed(points))) + np.log(borrowed / count),
                )
            return placed(points), placed(scores(points) - log_q)

        return Bound(log_density, propose)


def adapted(product: Factor) -> Factor:
    """A ``pooled`` product that does not rely on its flow to draw."""
    capped = parts_of(product, Capped)[0]
    return with_replaced(product, capped, Adapted(capped.factors, capped.powers, 0.0))


def _host(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def _widened(rounds: Mixture, targets: int) -> StudentMixture:
    """The rounds' proposals with a share for the prior, for each of that many ``targets``."""
    weights, means, roots = (t.cpu().double() for t in (rounds.weights, rounds.means, rounds.roots))
    dim = means.shape[1]
    # On unbounded space the prior is about a standard normal.
    weights = torch.cat([weights, (1 - weights.sum()).clamp(min=0.02)[None]])
    means = torch.cat([means, torch.zeros(1, dim)])
    covariances = torch.cat([roots @ roots.mT, torch.eye(dim)[None]])
    parts = weights / weights.sum(), means, covariances
    return StudentMixture(*(one.numpy()[None].repeat(targets, 0) for one in parts))
