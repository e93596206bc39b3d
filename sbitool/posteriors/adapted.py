"""A pool that may be far narrower than its flow, drawn by adaptive importance sampling."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._random import Stream
from .._threads import one_thread
from ..data import Dataset
from ..estimators import Bound, Factor, register
from ..samplers.covering import fit_cover
from ..samplers.importance import GOOD_EFFICIENCY, LEAST_EFFICIENCY, fit_proposal
from ..samplers.students import StudentMixture
from ..samplers.weights import MOST_K_HAT, efficiency, pareto_k
from .mixture import Mixture
from .product import parts_of, with_replaced
from .proposals import Capped
from .refusal import fingerprints

Proposal = tuple[StudentMixture, float]  # with the share of the draws that the flow gives beside it
_MANY = 4096  # draws, with which ``sample`` begins; to steer a round takes fewer
_WORK, _MOST_STAGES = 150, 22  # in passes of the default flow, for each point of a stage


@register
class Adapted(Capped):
    """Each observation gets a mixture, moved by degrees from the rounds' proposals to the pool.

    Where the pool is too curved for that, the flow gives a share of the draws. Where that is poor
    too, and many draws are wanted for one observation, it is covered with many components. The
    mixture's heavy tails bound the weights, so they need no ceiling.
    """

    kind = "undrawn product"  # its name in saved files
    _latest: tuple[list[str], Proposal] | None = None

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

        @one_thread()
        def fitted(thorough: bool) -> Proposal:
            dim, start = self.bijection.dim, _widened(self.correction.mixture, len(observed))
            shape, stream = (len(observed), 600 + 100 * dim, dim), Stream(0)
            mixture, _, worth, _ = fit_proposal(scores, shape, stream.numpy, start=start)
            own, heavy = worth.min(), False
            if thorough and own < GOOD_EFFICIENCY:  # few draws flatter a poor proposal
                points, log_q = mixture.sample(4 * shape[1], stream.numpy)
                log_weights = scores(points) - log_q
                own, heavy = efficiency(log_weights)[0], pareto_k(log_weights[0]) > MOST_K_HAT
            if own >= LEAST_EFFICIENCY and not heavy:
                return mixture, 0.0
            u = flow.weighted_draws(shape[1], stream)[0]
            theirs = efficiency(scores(_host(u)) - _host(flow.log_density(u))).min()
            stages = min(int(_WORK / (self.cost + dim / 4)), _MOST_STAGES)
            worthwhile = thorough and theirs < GOOD_EFFICIENCY
            if worthwhile and (covered := fit_cover(scores, start, stages, stream.numpy)):
                return covered, 0.0
            return mixture, float(theirs / (own + theirs))

        def proposal_for(count: int) -> Proposal:
            if len(observed) > 1 or count < _MANY:
                return fitted(False)
            if self._latest is None or self._latest[0] != fingerprints(observed):
                self._latest = fingerprints(observed), fitted(True)
            return self._latest[1]

        proposal: Proposal | None = None

        @torch.no_grad()
        def propose(count: int, stream: Stream) -> tuple[Tensor, Tensor]:
            nonlocal proposal
            mixture, share = proposal = proposal or proposal_for(count)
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
