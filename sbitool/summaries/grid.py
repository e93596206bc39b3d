"""What the summaries of series, images and volumes share: their axes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._tensors import as_floats
from .._threads import side_by_side
from ..data import Dataset, Field, Layout
from .summary import Pairs, Summary

_MOST_AXES, _MOST_CHANNELS = 3, 8
_BLOCK = 2**18  # entries
_EXAMPLES, _MOST_EXAMPLE_ENTRIES = (100, 300), 2**19


class GridSummary(Summary):
    """Reads each channel of a row by itself, as values on a grid of these ``sides``."""

    def __init__(self, part: str, layout: Layout, dim: int) -> None:
        super().__init__(part, layout, dim)
        self.axes = _axes(self.field)
        self.sides = [self.field.shape[axis] for axis in self.axes]

    @classmethod
    def suits(cls, field: Field, layout: Layout) -> bool:
        sides = [field.shape[axis] for axis in _axes(field)]
        few = len(sides) <= _MOST_AXES and field.entries <= _MOST_CHANNELS * math.prod(sides)
        return few and not field.ragged

    def forward(self, rows: Dataset, guess: Tensor | None) -> Tensor:
        blocks = self.grids(rows).split(max(1, _BLOCK // math.prod(self.sides)))
        columns = torch.cat(side_by_side(lambda block: self.columns(*_centred(block)), blocks))
        return columns.view(len(rows), -1).nan_to_num(0.0, 1e30, -1e30)

    def examples(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """Some grids from all over the ``pairs``, as ``columns`` gets them, and the u of each."""
        count = min(max(_MOST_EXAMPLE_ENTRIES // self.field.entries, _EXAMPLES[0]), _EXAMPLES[1])
        rows = torch.arange(0, len(pairs.u), -(-len(pairs.u) // count))
        grids = _centred(self.grids(pairs.data[rows]))[0]
        return grids, pairs.u[rows].repeat_interleave(len(grids) // len(rows), 0)

    def grids(self, rows: Dataset) -> Tensor:
        """``(n * channels, *sides)``, before they are centred."""
        axes, last = [axis + 1 for axis in self.axes], list(range(-len(self.axes), 0))
        return rows.x[self.part].movedim(axes, last).reshape(-1, *self.sides)

    def columns(self, grids: Tensor, size: Tensor) -> Tensor:
        """``(n, k)`` of ``grids (n, *sides)``, which were centred and divided by ``size (n, 1)``.

        A gap is 0.
        """
        raise NotImplementedError


def _centred(grids: Tensor) -> tuple[Tensor, Tensor]:
    values = as_floats(grids).flatten(1).clamp(-1e30, 1e30)
    values = (values - values.nanmean(1, keepdim=True)).nan_to_num().float()
    size = values.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return (values / size).view(grids.shape), size


def bounded(residuals: Tensor) -> Tensor:
    """The score of heavy-tailed noise, in the units of the ``residuals (n, ...)``."""
    usual = residuals.abs().mean(list(range(1, residuals.ndim)), keepdim=True) + 1e-12
    return (residuals / usual).tanh() * usual


def least_squares(gram: Tensor, products: Tensor) -> Tensor:
    """``(n, k)`` from ``gram (n, k, k)`` and ``products (n, k)``, even if it is singular."""
    floor = torch.diag_embed(1e-5 * gram.diagonal(0, 1, 2) + 1e-10)
    return (torch.linalg.inv_ex(gram + floor)[0] @ products[..., None])[..., 0].nan_to_num(0, 0, 0)


def place_of_largest(values: Tensor) -> tuple[Tensor, Tensor]:
    """The largest of each of ``values (n, *sides)``, and its place ``(n, axes)``."""
    largest, index = values.flatten(1).max(1)
    places: list[Tensor] = []
    for side in reversed(values.shape[1:]):
        index, place = index // side, index % side
        places.insert(0, place)
    return largest, torch.stack(places, 1).float()


def _axes(field: Field) -> list[int]:
    """Those that are not far shorter than the longest. The others hold channels."""
    if field.is_series:
        return [field.step_axis]
    least = min(_MOST_CHANNELS, max(field.shape) / 2)
    return [axis for axis, side in enumerate(field.shape) if side > least]
