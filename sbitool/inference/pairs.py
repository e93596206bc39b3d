"""The pairs that a trainer holds, and their split into training and validation rows."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

import torch
from torch import Tensor

from .._tensors import has_float64
from ..estimators.encoder import join_rows
from ..training import Rows, TensorRows
from ..training.rows import Batch

LEAST_ROWS = 10
_MOST_VALIDATION_ROWS = 20_000
_MOST_PREPARED_ENTRIES = 2**25


class Origin(IntEnum):
    """What a pair's theta was drawn from."""

    PRIOR = 0
    TRUNCATED_PRIOR = 1
    PROPOSAL = 2


class Pairs:
    """Raw rows in their own dtype. A row stays on its side of the split as more are added."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._theta: list[Tensor] = []
        self._x: list[Tensor] = []
        self._origins: list[Tensor] = []
        self._held = torch.zeros(0, dtype=torch.bool)
        self._fraction: float | None = None
        self._stay_put = False

    def __len__(self) -> int:
        return sum(map(len, self._origins))

    @property
    def shapes(self) -> tuple[int, tuple[int, ...]] | None:
        """The number of parameters and the shape of one x, once there are rows."""
        return (self._theta[0].shape[1], tuple(self._x[0].shape[1:])) if self._x else None

    @property
    def origins(self) -> Tensor:
        return torch.cat(self._origins)

    def add(self, theta: Tensor, x: Tensor, origin: Origin, device: torch.device | None) -> None:
        """Keep a copy on ``device``, by default the training device."""
        self._stay_put |= device not in (None, self.device)
        home = device or self.device
        for parts, rows in ((self._theta, theta), (self._x, x)):
            # float64 waits on the host to be centred, if the device would round it.
            fits = rows.dtype != torch.float64 or has_float64(home)
            parts.append(rows.to(home if fits else "cpu", copy=True))
        self._origins.append(torch.full((len(theta),), origin, dtype=torch.int8))

    def _tensors(self) -> tuple[Tensor, Tensor]:
        if len(self._x) > 1:
            self._theta, self._x = [join_rows(self._theta)], [join_rows(self._x)]
        return self._theta[0], self._x[0]

    def theta(self, index: Tensor) -> Tensor:
        """The parameters of these rows, on the host."""
        theta = self._tensors()[0]
        return theta[index.to(theta.device)].cpu()

    def take(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """These pairs, on the host."""
        x = self._tensors()[1]
        return self.theta(index), x[index.to(x.device)].cpu()

    def split(self, fraction: float | None, wanted: Tensor, afresh: bool) -> tuple[Tensor, Tensor]:
        """Shuffled indices of the training and the validation rows among those ``wanted``.

        Earlier rows are split again only ``afresh``, or if another ``fraction`` is asked for.
        """
        if afresh or fraction not in (None, self._fraction):
            self._held, self._fraction = self._held[:0], fraction
        total, new = len(self), len(self) - len(self._held)
        share = self._fraction or min(0.1, _MOST_VALIDATION_ROWS / total)
        self._held = torch.cat([self._held, torch.randperm(new) < round(share * new)])
        order = wanted.nonzero()[:, 0]
        order = order[torch.randperm(len(order))]
        # Each side needs two rows, whatever the fraction.
        for side in (True, False):
            lacking = 2 - int((self._held[order] == side).sum())
            self._held[order[self._held[order] != side][: max(lacking, 0)]] = side
        return order[~self._held[order]], order[self._held[order]]

    def rows(self, index: Tensor, prepare: Callable[..., Batch], with_origin: bool = False) -> Rows:
        """These rows for ``fit``: prepared once if they are small, and otherwise batch by batch.

        ``prepare`` takes theta and x, and ``with_origin`` also each row's ``Origin``.
        """
        tensors = (*self._tensors(), *([self.origins] if with_origin else []))
        lazy = TensorRows(*tensors, index=index, prepare=prepare)
        if self._stay_put or tensors[1].numel() > _MOST_PREPARED_ENTRIES:
            return lazy
        with torch.no_grad():
            blocks = list(lazy.batches(2**16, shuffle=False))
        return TensorRows(*(torch.cat(parts) for parts in zip(*blocks, strict=True)))
