"""The ratio of the likelihood to the evidence, learned by a classifier."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..nets.linear_start import LinearStart
from ..training.rows import Batch
from .base import Estimator
from .densities import softened
from .inputs import ParameterFeatures, PointNetwork
from .spec import EstimatorSpec


class RatioEstimator(Estimator):
    """The log-ratio of a linear Gaussian fit, plus what a residual network adds to it.

    It is known only up to a term in x, which no posterior depends on.
    """

    kind = "nre"
    gives_posterior = False

    def __init__(self, spec: EstimatorSpec, *description: Any) -> None:
        hidden, blocks = spec.hidden_features or 48, spec.num_transforms or 2
        super().__init__(replace(spec, hidden_features=hidden, num_transforms=blocks), *description)
        self.features = ParameterFeatures(self.bijection)
        self.marginal = LinearStart(self.dim, 0)
        self.start = LinearStart(self.dim, self.encoder.size if self.encoder.is_plain else 0)
        self.net = PointNetwork(2 * self.dim, self.encoder.size, 1, hidden, blocks, spec.ensemble)

    def fit_start(self, u: Tensor, x: Tensor) -> None:
        if self.spec.z_score_theta != "none":
            self.features.fit(u, self.bijection)
            # A little noise keeps the fits regular where x gives a discrete parameter away.
            features = self.features(u, self.bijection)
            features = features + 0.3 * self.features.discrete * torch.randn_like(features)
            prepared = self.encoder.prepare(x).flatten(1)
            self.marginal.fit(features, prepared)
            self.start.fit(features, prepared)

    def prepare(self, theta: Tensor, x: Tensor) -> Batch:
        u = self.bijection.unconstrain(theta)[0]
        return self.features(u, self.bijection), self.encoder.prepare(x)

    def batch_loss(self, *batch: Tensor, atoms: int = 10) -> Tensor:
        """Pick each x's own theta from among its neighbours' (Durkan et al. 2020)."""
        features, prepared = batch
        rows = torch.arange(len(features), device=features.device)
        index = (rows[:, None] + rows[:atoms]) % len(rows)
        logits = self._logits(features[index], self._embed(prepared))
        return softened(-logits.log_softmax(-1)[..., 0], self.dim)

    def _embed(self, prepared: Tensor) -> Tensor:
        return torch.cat([self.start.centre(prepared.flatten(1)), self.encoder(prepared)], -1)

    def _logits(self, features: Tensor, context: Tensor) -> Tensor:
        z = self.start(features, context[:, None, : self.dim])
        plain = self.marginal(features, self.marginal.intercept)
        points = torch.cat([features.expand_as(z), (z / 2).asinh()], -1)
        learned = self.net(points[None], context[:, self.dim :]).squeeze(-1)
        return learned + (plain.square() - z.square()).sum(-1) / 2

    def encode(self, x: Tensor) -> Tensor:
        return self._embed(self.encoder.prepare(x))

    def log_density(self, u: Tensor, context: Tensor) -> Tensor:
        # Each member has its own term in x, so only their logits can be averaged.
        return self._logits(self.features(u, self.bijection), context).mean(0)
