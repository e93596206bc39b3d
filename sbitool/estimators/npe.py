"""A density of theta given x."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._random import seeded
from .._tensors import as_shape, as_tensor, as_theta
from ..nets.linear_start import VaryingStart
from ..nets.summaries import Summaries
from ..training.rows import Batch
from .base import Estimator
from .densities import build_density, mixed, softened


class PosteriorEstimator(Estimator):
    """Theta becomes unbounded ``u``, a linear fit standardises it, and a density does the rest."""

    kind = "npe"
    gives_posterior = True

    def __init__(self, *description: Any) -> None:
        super().__init__(*description)
        regressed = self.encoder.is_plain and self.spec.z_score_theta in ("auto", "independent")
        self.summaries = Summaries(self.dim, self.encoder.size, wanted=regressed)
        regressors = self.dim if self.summaries.active else self.encoder.size
        self.start = VaryingStart(self.dim, regressors if regressed else 0)
        self.density = build_density(self.spec, self.dim, self.summaries.size)

    def fit_start(self, u: Tensor, x: Tensor) -> None:
        if self.summaries.wanted:
            self.summaries.fit(u, self.encoder.prepare(x), self.start)
        elif self.spec.z_score_theta != "none":
            self.start.fit(u, u[:, :0], shared=self.spec.z_score_theta == "structured")

    def prepare_x(self, x: Tensor) -> Tensor:
        return self.summaries(self.encoder.prepare(x))

    def prepare(self, theta: Tensor, x: Tensor) -> Batch:
        (u, log_det), prepared = self.unbounded(theta), self.prepare_x(x)
        z, change = self.start.standardise(u, self.start.place(prepared.flatten(1)))
        return z[:, None], prepared, (log_det + change)[:, None]

    def batch_loss(self, *batch: Tensor) -> Tensor:
        z, prepared, log_det = batch
        if not self.training:
            # Early stopping should judge rows with gaps too.
            prepared = self.encoder.with_gaps(prepared)
        loss = softened(-self.density.log_prob(z, self.encoder(prepared)), self.dim)
        return (loss - log_det).squeeze(-1)

    def embed(self, prepared: Tensor) -> Tensor:
        """The context: the linear fit's place, then the features."""
        return torch.cat([self.start.place(prepared.flatten(1)), self.encoder(prepared)], -1)

    def encode(self, x: Tensor) -> Tensor:
        return self.embed(self.prepare_x(x))

    def member_log_density(self, u: Tensor, context: Tensor) -> Tensor:
        """Each member's ``log_density``, ``(members, m, r)``."""
        z, log_det = self.start.standardise(u, context[:, None, : 2 * self.dim])
        return self.density.log_prob(z, context[:, 2 * self.dim :]) + log_det

    def log_density(self, u: Tensor, context: Tensor) -> Tensor:
        return mixed(self.member_log_density(u, context))

    def draw(self, count: int, context: Tensor) -> Tensor:
        members = self.spec.ensemble
        z = self.density.sample(-(-count // members), context[:, 2 * self.dim :])
        z = z.transpose(0, 1).flatten(1, 2)
        if members > 1:
            z = z.index_select(1, torch.randperm(z.shape[1], device=z.device)[:count])
        return self.start.restore(z, context[:, None, : 2 * self.dim])

    def log_prob(self, theta: Any, condition: Any) -> Tensor:
        """Score pairs: ``theta (..., n, d)`` given ``condition (n, *event)`` gives ``(..., n)``.

        One observation serves every row of ``theta``.
        """
        values = as_tensor(theta, "theta", self.names)
        rows = as_theta(values.flatten(0, -2) if values.ndim > 2 else values, self.dim)
        shape = values.shape[:-1] if values.ndim > 2 else rows.shape[:1]
        context = self.encode(self.encoder.observations(condition))
        if len(context) not in (1, shape[-1]):
            raise ValueError(
                f"theta has {shape[-1]} rows and x has {len(context)}; expected pairs."
            )
        u, log_det = self.bijection.unconstrain(rows)
        log_density = self.log_density(u.view(-1, len(context), self.dim).transpose(0, 1), context)
        return (log_density.T.flatten() + log_det).view(shape)

    def loss(self, theta: Any, condition: Any) -> Tensor:
        """``-log_prob``, as ``(n,)``."""
        return -self.log_prob(theta, condition)

    @torch.no_grad()
    def sample(self, sample_shape: Any, condition: Any, *, seed: int | None = None) -> Tensor:
        """``(*sample_shape, m, d)`` draws for ``condition (m, *event)``."""
        shape, context = as_shape(sample_shape), self.encode(self.encoder.observations(condition))
        with seeded(seed, self.device):
            u = self.draw(shape.numel(), context).transpose(0, 1)
        return self.bijection.constrain(u).reshape(*shape, len(context), self.dim)
