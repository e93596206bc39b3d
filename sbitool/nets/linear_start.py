"""A ridge regression with Gaussian residuals, from which a density estimator starts."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_PENALTIES = torch.logspace(-7, 2, 37, dtype=torch.float64)
_MOST_FEATURES = 2000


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
        """Fit to ``u (n, d)`` and ``features (n, f)`` on the host, or one ``shared`` mean and sd."""
        u, features = u.double(), features[:, : len(self.slope)].double()
        identity = torch.eye(u.shape[1], dtype=u.dtype)
        if shared:
            self.intercept = u.mean().expand(u.shape[1]).float().clone()
            covariance = u.var() * identity
        else:
            tidy = _typical(u, 20) & _typical(features, 8)
            residuals = self._regress(u[tidy], features[tidy])
            tidy[tidy.clone()] = _typical(residuals, 10)
            residuals = self._regress(u[tidy], features[tidy])
            covariance = residuals.T @ residuals / len(residuals)
            shrinkage = u.shape[1] / (len(residuals) + u.shape[1])
            covariance = covariance.lerp(covariance * identity, shrinkage)
        colouring = torch.linalg.cholesky(covariance + 1e-12 * identity).T
        self.colouring = colouring.float().contiguous()
        self.whitening = colouring.inverse().float().contiguous()
        self.log_det = -colouring.diagonal().log().sum().float()

    def _regress(self, u: Tensor, features: Tensor) -> Tensor:
        """Choose each column's penalty by leave-one-out error, and return those errors."""
        count, mean, offset = len(u), u.mean(0), features.mean(0)
        u, features = u - mean, features - offset
        energy, axes = torch.linalg.eigh(features.T @ features)
        scores = features @ axes
        gains = 1 / (energy.clamp(min=0) + count * _PENALTIES[:, None])
        fitted = scores.T @ u
        leverage = 1 / count + scores**2 @ gains.T
        errors = torch.stack(
            [
                (u - scores @ (gain[:, None] * fitted)) / (1 - share[:, None]).clamp(min=1e-9)
                for gain, share in zip(gains, leverage.T, strict=True)
            ]
        )
        best = (errors**2).sum(1).argmin(0)
        slope = axes @ (gains[best].T * fitted)
        self.slope = slope.float().contiguous()
        self.intercept = (mean - offset @ slope).float()
        return errors[best, :, torch.arange(u.shape[1])].T

    def centre(self, features: Tensor) -> Tensor:
        """The regression's prediction, ``(m, d)`` for ``(m, f)``."""
        return torch.addmm(self.intercept, features[:, : len(self.slope)], self.slope)

    def forward(self, u: Tensor, centre: Tensor) -> Tensor:
        return (u - centre) @ self.whitening

    def inverse(self, z: Tensor, centre: Tensor) -> Tensor:
        return z @ self.colouring + centre


def _typical(rows: Tensor, limit: float) -> Tensor:
    """Rows within ``limit`` robust sds in every column; all rows if over 5% would be lost."""
    if rows.shape[1] == 0:
        return torch.ones(len(rows), dtype=torch.bool)
    distance = (rows - rows.median(0).values).abs()
    spread = distance.kthvalue(max(1, int(0.9 * len(rows))), 0).values / 1.645
    typical = ((distance <= limit * spread) | (spread == 0)).all(1)
    return typical if typical.float().mean() >= 0.95 else torch.ones_like(typical)
