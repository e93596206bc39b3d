"""Closed-form estimates of the parameters, as extra features for a network."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from .ridge import robust_ridge

_MOST_FEATURES = 500
_MOST_PAIRED = 12
_AMPLE_ROWS = 500


class Summaries(nn.Module):
    """Appends an estimate of each of ``dim`` parameters to ``features`` scaled entries of x.

    A noise level shows only in what is left of x once the signal is taken out, which a network
    finds too late: it has overfitted by then. So a ridge regression guesses the parameters, a
    quadratic in that guess predicts x, and a second regression also sees the residuals' sizes.
    With no more entries than parameters nothing is left over, and x passes unchanged.
    """

    guess: Tensor
    signal: Tensor
    noise: Tensor
    estimate: Tensor
    pairs: Tensor
    damping: Tensor

    def __init__(self, dim: int, features: int, wanted: bool = True) -> None:
        super().__init__()
        self.active = wanted and dim < features <= _MOST_FEATURES
        self.size = features + dim * self.active
        if self.active:
            pairs = torch.triu_indices(dim, dim)
            self.register_buffer("pairs", pairs[:, : 0 if dim > _MOST_PAIRED else None].clone())
            terms = self.pairs.shape[1]
            self.register_buffer("guess", torch.zeros(features + 1, dim))
            self.register_buffer("signal", torch.zeros(dim + terms + 1, features))
            self.register_buffer("noise", torch.ones(features))
            self.register_buffer("estimate", torch.zeros(2 * features + terms + 1, dim))
            self.register_buffer("damping", torch.ones(()))

    def fit(self, u: Tensor, x: Tensor) -> Tensor:
        """Fit on the host. Returns ``forward(x)``, but with each row left out of its own fit."""
        if not self.active:
            return x
        u = (u - u.mean(0)) / u.std(0).clamp(min=1e-12)
        # The fewer rows per entry, the more the network should lean on the estimates.
        self.damping = torch.tensor(min(1.0, math.sqrt(len(x) / (_AMPLE_ROWS * x.shape[1]))))
        self.guess = _regress(x, u)[0]
        self.signal, residuals = _regress(self._terms(x), x)
        self.noise = residuals.abs().kthvalue(math.ceil(0.68 * len(x)), 0).values + 1e-3
        self.estimate, errors = _regress(self._evidence(x), u)
        return torch.cat([x * self.damping, u - errors], 1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.active:
            return x
        return torch.cat([x * self.damping, _apply(self.estimate, self._evidence(x))], 1)

    def _terms(self, x: Tensor) -> Tensor:
        guess = _apply(self.guess, x).clamp(-4, 4)
        first, second = (guess.index_select(1, columns) for columns in self.pairs.unbind())
        return torch.cat([guess, first * second / 2], 1)

    def _evidence(self, x: Tensor) -> Tensor:
        terms = self._terms(x)
        residuals = (x - _apply(self.signal, terms)) / self.noise
        return torch.cat([x, residuals.square().log1p(), terms[:, self.guess.shape[1] :]], 1)


def _regress(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    slope, intercept, errors, _ = robust_ridge(features, targets)
    return torch.cat([slope, intercept[None]]).float(), errors.float()


def _apply(weights: Tensor, features: Tensor) -> Tensor:
    return torch.addmm(weights[-1], features, weights[:-1])
