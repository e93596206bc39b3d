"""The prior cut to a posterior's region: the proposal of TSNPE (Deistler et al. 2022)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._random import seeded
from .._tensors import as_shape, as_theta
from .direct import resample, warn_if_collapsed
from .mixture import Mixture, fit_mixture

if TYPE_CHECKING:
    from .posterior import Posterior


class TruncatedPrior(nn.Module):
    """The prior wherever the posterior's density is above its ``quantile``.

    Draws come from a mixture that covers the region and are resampled by weight, so a region that
    is a speck of the prior costs no more than a large one.
    """

    is_proposal = True
    threshold: Tensor
    log_mass: Tensor

    def __init__(self, posterior: Posterior, quantile: float) -> None:
        super().__init__()
        self.posterior, self.quantile, self.names = posterior, quantile, posterior.names
        device = posterior.device
        count = min(max(10_000, math.ceil(10 / max(quantile, 1e-9))), 200_000)
        count = 10_000 if posterior.mcmc or posterior.target.blend else count
        with torch.no_grad(), seeded(0, device):
            theta = posterior.sample((count,), show_progress_bars=False)
            levels = posterior.log_prob(theta).sort().values
            self.register_buffer("threshold", levels[int(quantile * count)].clone())
            fitted = fit_mixture(posterior.estimator.unbounded(theta[:4000])[0].cpu())
            # The region's edge lies further out, in sds, the fewer its dimensions.
            dim, reach = theta.shape[1], -math.log(max(quantile, 1 / count))
            widening = math.sqrt(1 + 2 * math.sqrt(reach / dim) + 2 * reach / dim)
            covers = [
                Mixture(fitted.weights, fitted.means, fitted.roots * widening * factor)
                for factor in (0.7, 1.0)
            ]
            self.cover = Mixture.pool(covers, [0.25, 0.5]).to(device)
            self.register_buffer(
                "log_mass", self._propose(2**15)[1].logsumexp(1)[0] - math.log(2**15)
            )

    @property
    def device(self) -> torch.device:
        return self.posterior.device

    def _propose(self, count: int) -> tuple[Tensor, Tensor]:
        posterior, from_prior = self.posterior, count // 4
        estimator = posterior.estimator
        prior_draws = estimator.unbounded(posterior.prior.sample((from_prior,)))[0]
        u = torch.cat([prior_draws, self.cover.sample(count - from_prior)])
        log_prior = posterior.target.log_prior(u)
        inside = posterior.log_prob(estimator.bijection.constrain(u)) >= self.threshold
        return u[None], torch.where(inside, self.cover.log_weight(u, log_prior), -math.inf)[None]

    @torch.no_grad()
    def sample(self, sample_shape: int | Sequence[int] = (), seed: int | None = None) -> Tensor:
        """Draws of shape ``(*sample_shape, d)``."""
        shape = as_shape(sample_shape)
        with seeded(seed, self.device):
            u, sizes, _ = resample(self._propose, shape.numel(), 8 * shape.numel() + 1024, True)
        warn_if_collapsed(sizes, shape.numel())
        return self.posterior.estimator.bijection.constrain(u).reshape(*shape, u.shape[-1])

    def log_prob(self, theta: Any) -> Tensor:
        """The log-density of ``(n, d)`` as ``(n,)``; ``-inf`` outside the region."""
        rows = as_theta(theta, len(self.names), self.posterior.estimator.names)
        inside = self.posterior.log_prob(rows) >= self.threshold - 1e-3
        return torch.where(inside, self.posterior.prior.log_prob(rows) - self.log_mass, -math.inf)

    def describe(self) -> dict[str, Any]:
        return {**self.posterior.describe(), "kind": "truncated prior", "quantile": self.quantile}
