"""A density of theta given x, as a continuous flow trained by flow matching."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._random import Stream
from ..priors.part import normal_log_density
from .factor import register
from .inputs import PointEstimator, PointNetwork
from .npe import PosteriorEstimator
from .spec import EstimatorSpec

_STEPS = 10
_NUDGE = 2e-3
_REACH = 30
_TIMES_PER_ROW = {"training": 4, "validation": 32}
_TIME_FEATURES = 4


class MatchedFlow(nn.Module):
    """The path ``cos(a) z + sin(a) noise``, with ``a = t**2 pi / 2`` (Lipman et al. 2023).

    The network gives the velocity in ``a``. It is zero for a standard normal, so a new flow is
    the identity. The square spends more time near ``z``, where fine structure forms.
    """

    def __init__(self, dim: int, context: int, spec: EstimatorSpec) -> None:
        super().__init__()
        self.dim, self.members = dim, spec.ensemble
        self.net = PointNetwork(dim + _TIME_FEATURES, context, dim, spec)

    def velocity(self, points: Tensor, time: Tensor, context: Tensor) -> Tensor:
        """``(members, m, r, dim)``, for a ``time`` that broadcasts against ``points``."""
        clock = torch.cat([4 * time - 2, (3 * time).cos(), (6 * time).sin(), (9 * time).cos()], -1)
        inputs = torch.cat([points, clock.expand(*points.shape[:-1], -1)], -1)
        # Far from the training rows the network is a polynomial, and a path would blow up.
        return self.net(inputs, context).clamp(-2 * _REACH, 2 * _REACH)

    def loss(self, z: Tensor, context: Tensor) -> Tensor:
        """The squared error of the velocity, ``(members, n)``, for ``z (n, 1, dim)``."""
        count = _TIMES_PER_ROW["training" if self.training else "validation"]
        noise = torch.randn(len(z), count // 2, self.dim, device=z.device)
        strata = torch.arange(count // 2, device=z.device)[:, None]
        time = (strata + torch.rand_like(noise[..., :1])) / (count // 2)
        # Opposite noise at the same time cancels much of the gradient's variance.
        noise, time = torch.cat([noise, -noise], 1), time.repeat(1, 2, 1)
        angle, z = time.square() * math.pi / 2, z.clamp(-_REACH, _REACH)
        cos, sin = angle.cos(), angle.sin()
        velocity = self.velocity((cos * z + sin * noise)[None], time, context)
        return (velocity - (cos * noise - sin * z)).square().sum(-1).mean(-1)

    def sample(self, count: int, context: Tensor, stream: Stream) -> Tensor:
        noise = stream.normal(self.members, len(context), count, self.dim, device=context.device)
        return _integrate(lambda z, time: self.velocity(z, time, context), noise, 1, 0)

    def log_prob(self, z: Tensor, context: Tensor) -> Tensor:
        """The whole divergence is taken by finite differences, which need no backward pass."""
        nudges = _NUDGE * torch.eye(self.dim + 1, device=z.device)[:, :-1]

        def slope(state: Tensor, time: Tensor) -> Tensor:
            points = (state[..., None, :-1] + nudges).flatten(2, 3)
            velocity = self.velocity(points, time, context).unflatten(2, (-1, self.dim + 1))
            own = velocity[..., -1, :]
            divergence = (velocity.diagonal(0, -2, -1) - own).sum(-1, keepdim=True) / _NUDGE
            return torch.cat([own, divergence], -1)

        start = nn.functional.pad(z, (0, 1)).expand(self.members, -1, -1, -1)
        end = _integrate(slope, start, 0, 1)
        return normal_log_density(end[..., :-1]).sum(-1) + end[..., -1]


def _integrate(
    slope: Callable[[Tensor, Tensor], Tensor], state: Tensor, start: float, end: float
) -> Tensor:
    """Fixed Runge-Kutta steps in time, for a ``slope`` that is given per unit of angle."""
    times = torch.linspace(start, end, 2 * _STEPS + 1, device=state.device)[:, None]
    step = math.pi * (end - start) / _STEPS
    for index in range(_STEPS):
        first, middle, last = times[2 * index : 2 * index + 3]
        a = step * first * slope(state, first)
        b = step * middle * slope(state + a / 2, middle)
        c = step * middle * slope(state + b / 2, middle)
        d = step * last * slope(state + c, last)
        state = state + (a + 2 * (b + c) + d) / 6
    return state


@register
class FlowMatchingEstimator(PointEstimator, PosteriorEstimator):
    """As ``PosteriorEstimator``, with a ``MatchedFlow`` as its density (Dax et al. 2023)."""

    kind = "fmpe"
    takes_proposals = False

    def build_density(self, features: int) -> MatchedFlow:
        return MatchedFlow(self.dim, features, self.spec)

    @property
    def cost(self) -> float:
        return 4 * _STEPS

    def batch_loss(self, *batch: Tensor) -> Tensor:
        z, _, *prepared = batch
        return self.density.loss(z, self.reader.embed(*prepared, gaps=True))
