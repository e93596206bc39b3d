"""Turns each periodic parameter's circle, so that its seam lies opposite the posterior."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from .._rule import Choice
from ..priors.part import normal_cdf, normal_log_density, probit
from ..regression.ridge import Ridge, predicted
from ..regression.scoring import Residuals, improved

_MOST_FEATURES = 2000  # as for the other closed forms


class Rotation(nn.Module):
    """A rotation of each periodic parameter that depends on x, and so keeps the density exact.

    A flow on an interval sees a mode on the seam as two, at opposite infinities of ``u``. So a
    ridge regression of the angle's cosine and sine on x estimates the angle, and the flow models
    the error of that estimate, for which the seam is half a turn away. Without periodic parameters
    it holds nothing, and ``turns`` has no columns.
    """

    periodic: Tensor
    weights: Tensor

    def __init__(self, periodic: list[bool], features: int) -> None:
        super().__init__()
        self.features = features if features <= _MOST_FEATURES else 0
        self.size = len(periodic) if any(periodic) else 0
        if self.size:
            self.register_buffer("periodic", torch.tensor(periodic))
            self.register_buffer("weights", torch.zeros(self.features + 1, 2, self.size))

    def fit(self, u: Tensor, x: Tensor) -> Choice:
        """Fit to host rows ``u (n, d)`` and ``x (n, features)``."""
        choice, x = Choice("adjustment", "rotation"), x[:, : self.features]
        self.weights[-1, 0] = 1  # no turn
        with choice.trial():
            angles = math.tau * (normal_cdf(u) - 0.5)
            points = torch.cat([angles.cos(), angles.sin()], 1)
            weights, errors = Ridge(x).weights(points)
            turned = self(u, self._turns(points - errors))[0]
            log_det = normal_log_density(u) - normal_log_density(turned)
            plain = Residuals.of(Ridge(x).weights(u)[1])
            new = Residuals(Ridge(x).weights(turned)[1], log_det)
            wins = improved(plain, new, choice, self.periodic)
            self.weights[..., wins] = weights.unflatten(1, (2, -1))[..., wins]
        return choice

    def turns(self, x: Tensor) -> Tensor:
        """``(m, d)``: how far each estimate is from the middle of its interval, in turns."""
        if not self.size:
            return x[:, :0]
        return self._turns(predicted(self.weights.flatten(1), x[:, : self.features]))

    def _turns(self, points: Tensor) -> Tensor:
        cos, sin = points.chunk(2, 1)
        return sin.atan2(cos.where(self.periodic, 1.0)) / math.tau

    def forward(self, u: Tensor, turns: Tensor) -> tuple[Tensor, Tensor | float]:
        """``u`` turned back by ``turns``, and the log-determinant. Negative turns undo it."""
        if not self.size:
            return u, 0.0
        place = (normal_cdf(u) - turns).remainder(1).clamp(1e-7, 1 - 1e-7)
        turned = torch.where(self.periodic, probit(place, 1 - place), u)
        return turned, (normal_log_density(u) - normal_log_density(turned)).sum(-1)
