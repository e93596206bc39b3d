"""A density of x given theta."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..nets.linear_start import LinearStart
from ..priors import Bijection
from ..training.rows import Batch
from .base import Estimator
from .densities import build_density, mixed, softened
from .inputs import ParameterFeatures
from .spec import EstimatorSpec

_CELL_POINTS = 8
_MOST_ENTRIES = 512


def check_spec(spec: EstimatorSpec) -> None:
    """Refuse what a density of x cannot have."""
    if spec.embedding_net not in (None, "none") or spec.allow_missing:
        asked = "allow_missing" if spec.allow_missing else "an embedding_net"
        raise ValueError(
            f"NLE models every entry of x itself, so it does not support {asked}. "
            "Use NRE, which also takes trials=, or SNPE or FMPE."
        )


class Cells(nn.Module):
    """The cell about each value of x, over which training spreads it.

    A density would grow without limit on counts, flags, constants and other repeated values.
    Their likelihood is the mass in a cell: ``step`` wide in x, and at least ``least`` once scaled.
    """

    step: Tensor
    least: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("step", torch.zeros(size))
        self.register_buffer("least", torch.zeros(size))

    def fit(self, x: Tensor) -> None:
        for index, column in enumerate(x.flatten(1).double().T):
            values, counts = column.unique(return_counts=True)
            if len(values) == 1:
                self.least[index] = 1.0
            elif (values == values.round()).all():
                self.step[index] = values.diff().min() if len(values) < len(x) / 2 else 1.0
            elif counts.max() > max(2, len(x) / 50):
                self.step[index], self.least[index] = values.diff().min(), 0.05


class LikelihoodEstimator(Estimator):
    """A linear fit on theta standardises the scaled x, and a density does the rest."""

    kind = "nle"
    gives_posterior = False

    def __init__(
        self, spec: EstimatorSpec, bijection: Bijection, x_shape: tuple[int, ...], *names: Any
    ) -> None:
        check_spec(spec)
        if math.prod(x_shape) > _MOST_ENTRIES:
            raise ValueError(
                f"x has {math.prod(x_shape)} entries; NLE models them all, and supports at most "
                f"{_MOST_ENTRIES}. Summarise x, or use NRE or SNPE, which take an embedding_net."
            )
        super().__init__(replace(spec, embedding_net="none"), bijection, x_shape, *names)
        self.size = self.encoder.size
        self.features, self.cells = ParameterFeatures(self.bijection), Cells(self.size)
        self.start = LinearStart(self.size, self.dim)
        self.density = build_density(self.spec, self.size, self.dim)

    def fit_start(self, u: Tensor, x: Tensor) -> None:
        if self.spec.z_score_theta != "none":
            self.features.fit(u, self.bijection)
        self.cells.fit(x)
        self.start.fit(_spread(*self._cells(x)), self.features(u, self.bijection))

    def _cells(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The middles and the widths of the scaled rows' cells."""
        middles = self.encoder.prepare(x)
        widths = self.cells.least.expand_as(middles)
        if self.cells.step.any():
            rows, half = x.cpu().double(), self.cells.step.cpu().view(x.shape[1:]) / 2
            low, high = (self.encoder.prepare(rows + side * half) for side in (-1, 1))
            middles, widths = (low + high) / 2, widths.maximum(high - low)
        return middles, widths

    def prepare(self, theta: Tensor, x: Tensor) -> Batch:
        return self.features(self.bijection.unconstrain(theta)[0], self.bijection), *self._cells(x)

    def batch_loss(self, *batch: Tensor) -> Tensor:
        features, middles, widths = batch
        z = self.start(_spread(middles, widths), self.start.centre(features))
        loss = softened(-self.density.log_prob(z[:, None], features), self.size)
        return loss.squeeze(-1) - self.start.log_det

    def encode(self, x: Tensor) -> Tensor:
        """``(m, k, size)``: points that fill each observation's cell, or just the observation."""
        middles, widths = self._cells(x)
        if not self.cells.step.any():
            return middles[:, None]
        order = torch.rand(_CELL_POINTS, self.size, generator=torch.Generator().manual_seed(0))
        places = ((order.argsort(0) + 0.5) / _CELL_POINTS - 0.5).to(middles.device)
        return middles[:, None] + places * widths[:, None]

    def log_density(self, u: Tensor, context: Tensor) -> Tensor:
        features = self.features(u, self.bijection).expand(len(context), -1, -1).flatten(0, 1)
        centre = self.start.centre(features).view(len(context), -1, 1, self.size)
        z = self.start(context[:, None], centre).flatten(0, 1)
        values = mixed(self.density.log_prob(z, features))
        return mixed(values.T).view(len(context), -1) + self.start.log_det


def _spread(middles: Tensor, widths: Tensor) -> Tensor:
    return torch.addcmul(middles, widths, torch.rand_like(middles) - 0.5)
