"""How the entries of x vary together at any one context, for the robust mode."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..nets import ResidualMLP
from ..regression.ridge import Ridge
from ..regression.scaling import Scaler
from ..training import FitSettings, TensorRows, fit

_PARAMETER_ROWS = 256
_MOST_PRODUCTS = 1000
_FREEDOM = 5.0  # so that a few wild rows do not own the fit


class GaussianByContext(nn.Module):
    """The mean and the covariance of scaled entries ``z`` over the prior, given the context.

    A regression and a network give each entry's mean and sd at theta and the context. The moments
    are then taken over ``examples`` of theta.
    """

    examples: Tensor
    slopes: Tensor
    unit: Tensor
    correlations: Tensor

    def __init__(self, dim: int, context: int, size: int) -> None:
        super().__init__()
        self.products = dim * context <= _MOST_PRODUCTS
        terms = dim + context + dim * context * self.products
        self.scaler, self.network = Scaler((context,)), ResidualMLP(dim + context, 2 * size)
        self.register_buffer("examples", torch.zeros(_PARAMETER_ROWS, dim))
        self.register_buffer("slopes", torch.zeros(terms + 1, size))
        self.register_buffer("unit", torch.ones(size))
        self.register_buffer("correlations", torch.eye(size))
        self.network.freeze()

    def fit(self, theta: Tensor, context: Tensor, z: Tensor) -> None:
        """From host rows ``(n, d)``, ``(n, c)`` and ``(n, size)``."""
        (scaling := Scaler(theta.shape[1:])).fit(theta)
        self.scaler.fit(context, logs=False)
        theta, context, z = scaling(theta), self.scaler(context), z.float()
        self.examples = theta[torch.arange(_PARAMETER_ROWS) % len(theta)]
        self.slopes, errors = Ridge(self._terms(theta, context)).weights(z)
        self.unit = errors.abs().mean(0).clamp(min=1e-6)
        inputs, errors = torch.cat([theta, context], 1), errors / self.unit
        held = max(len(z) // 10, 1)
        rows = TensorRows(inputs[held:], errors[held:]), TensorRows(inputs[:held], errors[:held])
        with self.network.thawed():
            fit(self.network, _loss, *rows, FitSettings(learning_rate=3e-3))
        mean, log_sd = _moments(self.network, inputs)
        scores = ((errors - mean) / log_sd.exp()).clamp(-4, 4)
        share = z.shape[1] / (len(z) + z.shape[1])
        self.correlations = (scores.T @ scores / len(z)).lerp(self.correlations, share)

    def forward(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """The mean ``(size,)`` and the precision at one ``context (c,)``, on the host."""
        theta = self.examples
        context = self.scaler(context[None]).expand(len(theta), -1)
        mean, log_sd = _moments(self.network, torch.cat([theta, context], 1))
        line = torch.addmm(self.slopes[-1], self._terms(theta, context), self.slopes[:-1])
        means, sds = ((line + mean * self.unit).cpu().double(), (log_sd.exp() * self.unit).cpu())
        noise = (sds.T @ sds / len(sds) * self.correlations.cpu()).double()
        return means.mean(0), (means.T.cov() + noise).inverse()

    def _terms(self, theta: Tensor, context: Tensor) -> Tensor:
        products = [(theta[:, :, None] * context[:, None]).flatten(1)] if self.products else []
        return torch.cat([theta, context, *products], 1)


def _moments(network: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_sd = network(inputs)[0].chunk(2, 1)
    return mean, log_sd.clamp(-8, 8)


def _loss(network: nn.Module, inputs: Tensor, errors: Tensor) -> Tensor:
    mean, log_sd = _moments(network, inputs)
    distances = ((errors - mean) / log_sd.exp()).square()
    return (log_sd + (_FREEDOM + 1) / 2 * (distances / _FREEDOM).log1p()).sum(1)
