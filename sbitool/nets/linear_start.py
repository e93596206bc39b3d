"""A ridge regression with Gaussian residuals, from which a density estimator starts."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .ridge import robust_ridge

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
            slope, intercept, residuals, tidy = robust_ridge(features, u)
            self.slope, self.intercept = slope.float().contiguous(), intercept.float()
            residuals = residuals[tidy]
            covariance = residuals.T @ residuals / len(residuals)
            shrinkage = u.shape[1] / (len(residuals) + u.shape[1])
            covariance = covariance.lerp(covariance * identity, shrinkage)
        colouring = torch.linalg.cholesky(covariance + 1e-12 * identity).T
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
