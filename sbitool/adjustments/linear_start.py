"""A ridge regression with Gaussian residuals, from which a density estimator starts."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..regression.ridge import Ridge

_MOST_FEATURES = 2000
_FEW_ROWS = 0.1  # with under ten rows for each dimension, thin directions arise by chance
_THINNEST = 1e-7  # about what float32 resolves


class LinearStart(nn.Module):
    """``z = (u - features @ slope - intercept) @ whitening``. A new one is the identity.

    With few rows and many noisy features this alone is hard to beat, so the network that
    models ``z`` starts as a standard normal and has to earn its place on validation.
    """

    slope: Tensor
    intercept: Tensor
    whitening: Tensor
    colouring: Tensor
    log_det: Tensor

    def __init__(self, dim: int, features: int) -> None:
        super().__init__()
        self.register_buffer(
            "slope", torch.zeros(features if features <= _MOST_FEATURES else 0, dim)
        )
        self.register_buffer("intercept", torch.zeros(dim))
        self.register_buffer("whitening", torch.eye(dim))
        self.register_buffer("colouring", torch.eye(dim))
        self.register_buffer("log_det", torch.zeros(()))

    def fit(self, u: Tensor, features: Tensor, shared: bool = False) -> None:
        """Fit ``u (n, d)`` to ``features (n, f)`` on the host, or by one ``shared`` mean and sd."""
        u, features = u.double(), features[:, : len(self.slope)].double()
        if shared:
            self.intercept = u.mean().expand(u.shape[1]).float().clone()
            self._whiten(u.var() * torch.eye(u.shape[1]))
            return
        slope, intercept, residuals, tidy = Ridge(features).robust(u)
        self.slope, self.intercept = slope.float().contiguous(), intercept.float()
        self._fit_residuals(residuals[tidy], (u - residuals)[tidy])

    def standardise_only(self, u: Tensor) -> None:
        """Give each parameter a mean of 0 and an sd of 1, whatever the features."""
        self.intercept = u.mean(0)
        self._whiten(u.var(0).diag())

    def keep_apart(self) -> None:
        """Scale each residual by its own sd, and mix none with another."""
        self._whiten(self.colouring.square().sum(0).diag())

    def _fit_residuals(self, residuals: Tensor, centres: Tensor) -> None:
        dim, residuals = residuals.shape[1], self._even_out(residuals, centres)
        covariance = residuals.T @ residuals / len(residuals)
        shrinkage = dim / (len(residuals) + dim)
        if shrinkage > _FEW_ROWS:
            self._whiten(covariance.lerp(covariance.diag().diag(), shrinkage))
            return
        # Correlations shrink on a log scale, which leaves a thin direction thin.
        sds = covariance.diag().sqrt().clamp(min=1e-30)
        sizes, axes = torch.linalg.eigh(covariance / sds / sds[:, None])
        sizes = sizes.clamp(min=_THINNEST) ** (1 - shrinkage)
        self._whiten((axes * sizes) @ axes.T * sds * sds[:, None])

    def _even_out(self, residuals: Tensor, centres: Tensor) -> Tensor:
        return residuals

    def _whiten(self, covariance: Tensor) -> None:
        colouring = torch.linalg.cholesky(
            covariance.double() + 1e-12 * torch.eye(len(covariance))
        ).T
        self.colouring = colouring.float().contiguous()
        self.whitening = colouring.inverse().float().contiguous()
        self.log_det = -colouring.diagonal().log().sum().float()

    def centre(self, features: Tensor) -> Tensor:
        """The regression's prediction, ``(m, d)`` for ``(m, f)``."""
        return torch.addmm(self.intercept, features[:, : len(self.slope)], self.slope)

    def forward(self, u: Tensor, centre: Tensor) -> Tensor:
        return (u - centre) @ self.whitening

    def inverse(self, z: Tensor, centre: Tensor) -> Tensor:
        return z @ self.colouring + centre
