"""Where the simulator fails, learned from the rows that did."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from ..nets import ResidualMLP
from ..nets.linear_start import LinearStart
from ..training import FitSettings, TensorRows, fit

_LEAST_ROWS = 20


class FailureModel(nn.Module):
    """The log-odds that a simulation at ``u`` works. No row that worked is much below ``floor``."""

    floor: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.scaling = LinearStart(dim, 0)
        self.network = ResidualMLP(dim, 1, hidden=32)
        self.register_buffer("floor", torch.zeros(()))

    def forward(self, u: Tensor) -> Tensor:
        return self.network(self.scaling(u, self.scaling.intercept).clamp(-10, 10))[0, ..., 0]

    def log_chance(self, u: Tensor) -> Tensor:
        return nn.functional.logsigmoid(self(u))

    def fence(self, u: Tensor) -> Tensor:
        """Log-weights for a flow, which knows the chance already but blurs a sharp edge."""
        return 5 * (self(u) - self.floor).clamp(max=0)


def fit_failures(u: Tensor, worked: Tensor) -> FailureModel | None:
    """From shuffled host rows ``u (n, d)``; ``None`` unless failing clearly depends on them."""
    if min(worked.sum(), (~worked).sum()) < _LEAST_ROWS:
        return None

    def loss(model: FailureModel, u: Tensor, worked: Tensor) -> Tensor:
        return nn.functional.softplus(model(u) * (1 - 2 * worked))

    model = FailureModel(u.shape[1])
    model.scaling.fit(u, u[:, :0])
    validation, training = torch.arange(len(u)).tensor_split([len(u) // 5])
    rows = (TensorRows(u, worked.float(), index=index) for index in (training, validation))
    best = fit(model, loss, next(rows), next(rows), FitSettings(weight_decay=0.0)).best_loss
    rate = float(worked.float().mean())
    if not best < -0.9 * (rate * math.log(rate) + (1 - rate) * math.log1p(-rate)):
        return None
    model.floor = model.requires_grad_(False)(u[worked]).quantile(0.002).clamp(max=0)
    return model
