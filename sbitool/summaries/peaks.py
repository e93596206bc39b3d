"""The strongest bump and the deepest dip in a series or an image."""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor

from .._tensors import padded
from ..data import Layout
from .grid import bounded, least_squares, place_of_largest
from .located import Located
from .summary import SLOW, Pairs, register_summary

_STEPS, _STEPS_AT_USUAL_WIDTH, _ORDER = 6, 2, 4
_NARROWEST = 0.4  # entries


@register_summary
class Peaks(Located):
    """Fits a Gaussian on a sloping background, for a thing at an unknown place.

    A pyramid of matched filters finds the strongest response, and Gauss-Newton steps refine its
    place and its width along each axis. There are columns for the bump, for the dip, and for the
    stronger of the two. That one is also expanded in shapelets (Refregier 2003) of the ``usual``
    width, of which a regression can make the matched filter of any other shape or noise.
    """

    kind, cost = "peaks", 2 * SLOW
    usual: Tensor

    def __init__(self, part: str, layout: Layout, dim: int) -> None:
        super().__init__(part, layout, dim)
        self.register_buffer("usual", torch.ones(len(self.sides)))

    def fit(self, pairs: Pairs) -> None:
        grids, u = self.examples(pairs)
        self.usual = _stronger(grids, _STEPS)[1].median(0).values
        self.fit_count(grids, u)

    def strongest(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        place, width = _stronger(grids, _STEPS // 2)
        basis = _Shapelets(place, width, self.sides, 2)
        weights = basis.fitted(grids)
        weights = padded(weights[:, basis.background :], basis.background, 0)
        return place / place.new_tensor(self.sides), basis.summed(weights)

    def columns_of_one(self, grids: Tensor, size: Tensor) -> Tensor:
        strength, starts, widths = _strongest(grids.detach())
        bump, dip = (_gaussian(grids, size, *one) for one in zip(starts, widths, strict=True))
        either = torch.where(strength[0] >= strength[1], bump, dip)
        place, width = either[:, : len(self.sides)], self.usual.to(grids).expand(len(grids), -1)
        place = _refined(grids, place, width, _STEPS_AT_USUAL_WIDTH, widening=0.0)[0]
        basis = _Shapelets(place, width, self.sides, _ORDER)
        weights = basis.fitted(grids)
        of_noise = basis.fitted(bounded(grids - basis.summed(weights)))
        shape = torch.cat([one[:, basis.background :] for one in (weights, of_noise)], 1)
        height = shape[:, :1]
        relative = (shape[:, 1:] * _inverse(height)).clamp(-10, 10)
        shapelets = place, shape * size, ((height * size).abs() + 1e-30).log(), relative
        return torch.cat([bump, dip, either, *shapelets], 1)


def _stronger(grids: Tensor, steps: int) -> tuple[Tensor, ...]:
    """The place and the width of the stronger of the bump and the dip."""
    strength, *start = _strongest(grids.detach())
    place, width = (one[0].where(strength[0] >= strength[1], one[1]) for one in start)
    return _refined(grids, place, width, steps)[:2]


def _gaussian(grids: Tensor, size: Tensor, place: Tensor, width: Tensor) -> Tensor:
    """The columns of the one that is found from this start. Its place comes first."""
    place, width, level, height, tilt = _refined(grids, place, width, _STEPS)
    height, volume = height * size, width.prod(1, keepdim=True)
    mean_width = volume ** (1 / width.shape[1])
    scales = torch.cat([width, mean_width, height, height * volume, height * volume.sqrt()], 1)
    return torch.cat([place, scales, (scales.abs() + 1e-30).log(), level * size, tilt], 1)


def _refined(
    grids: Tensor, place: Tensor, width: Tensor, steps: int, widening: float = 0.4
) -> tuple[Tensor, ...]:
    """The place, width, level, height and tilt. A step's log ``widening`` is at most so much."""
    sides, axes = grids.new_tensor(grids.shape[1:]), place.shape[1]
    for _ in range(steps):
        weights = _Shapelets(place, width, list(grids.shape[1:]), 2).fitted(grids)
        level, _, height, shift, widen, tilt = weights.split(
            [1, axes, 1, axes, axes, math.comb(axes, 2)], 1
        )
        unit = _inverse(height)
        place = (place + width * (shift * unit).clamp(-0.7, 0.7)).clamp(0 * sides, sides - 1)
        width = width * (widen * unit).clamp(-widening, widening).exp()
        width = width.clamp(0 * sides + _NARROWEST, sides)
    return place, width, level, height - widen.sum(1, keepdim=True) / 2, tilt * unit


def _inverse(height: Tensor) -> Tensor:
    return height / (height**2 + 1e-12)


def _strongest(grids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For bumps and for dips: the response ``(2, n, 1)``, its place and width ``(2, n, axes)``."""
    axes, variance, stride = range(1, grids.ndim), 0.0, 1
    found: list[Tensor] = []
    for axis in axes:
        ramp = torch.linspace(-1, 1, grids.shape[axis], device=grids.device)
        ramp = ramp.view(-1, *[1] * (grids.ndim - 1 - axis))
        grids = grids - ramp * (grids * ramp).mean(list(axes), True) / ramp.square().mean()
    while not found or min(grids.shape[1:]) >= 6:
        for axis in [*axes, *axes]:
            longer, side = padded(grids, 1, 1, axis), grids.shape[axis]
            grids = (longer.narrow(axis, 0, side) + longer.narrow(axis, 2, side)) / 4 + grids / 2
        variance += stride**2
        height, place = place_of_largest(torch.cat([grids, -grids]))
        response = height[:, None] * variance ** (len(axes) / 4)
        found.append(torch.cat([response, stride * place, 0 * place + math.sqrt(variance)], 1))
        grids, stride = grids[:, *[slice(None, None, 2)] * len(axes)], 2 * stride
    table = torch.stack(found)
    best = table.gather(0, table[..., :1].argmax(0, keepdim=True).expand_as(table[:1]))
    response, place, width = best.view(2, len(grids), -1).split([1, len(axes), len(axes)], -1)
    return response, place, width


class _Shapelets:
    """A level, a ramp along each axis, and then each row's Hermite functions up to this ``order``.

    Each is a product over the axes, so no basis of the grid's size is ever built.
    """

    def __init__(self, place: Tensor, width: Tensor, sides: list[int], order: int) -> None:
        axes, self.background = range(len(sides)), 1 + len(sides)
        powers = [one for one in product(range(order + 1), repeat=len(sides)) if sum(one) <= order]
        powers.sort(key=lambda one: (sum(one), [-k for k in sorted(one)[::-1]], [-k for k in one]))
        ramps = [[int(other == axis) for other in axes] for axis in [-1, *axes]]
        index = torch.tensor(ramps + [[2 + k for k in one] for one in powers], device=place.device)
        self.tables, self.gram, self.position = [], place.new_ones(()), 0 * index[:, 0]
        for axis, side in enumerate(sides):
            entries = torch.arange(side, device=place.device)
            z = ((entries - place[:, axis, None]) / width[:, axis, None]).clamp(-8, 8)
            bump = (-(z**2) / 2).exp()
            functions = [torch.ones_like(z), (entries / side - 0.5).expand_as(z), bump, bump * z]
            for k in range(1, order):
                functions.append(z * functions[-1] - k / 2 * functions[-2])
            table, used = torch.stack(functions, 1), index[:, axis]
            self.gram = self.gram * (table @ table.mT).index_select(1, used).index_select(2, used)
            self.tables.append(table)
            self.position = len(functions) * self.position + used

    def fitted(self, grids: Tensor) -> Tensor:
        """The weights ``(n, k)`` of least squares."""
        products = _transformed(grids, self.tables).flatten(1)
        return least_squares(self.gram, products.index_select(1, self.position))

    def summed(self, weights: Tensor) -> Tensor:
        """The grids that these weights stand for."""
        counts = [table.shape[1] for table in self.tables]
        spread = weights.new_zeros(len(weights), math.prod(counts))
        spread = spread.index_copy(1, self.position, weights).view(-1, *counts)
        return _transformed(spread, [table.mT for table in self.tables])


def _transformed(grids: Tensor, tables: list[Tensor]) -> Tensor:
    """Each axis of ``grids (n, *sides)``, multiplied by its table ``(n, new side, side)``."""
    for table in tables:
        rest = grids.shape[2:]
        grids = grids.reshape(len(grids), table.shape[2], -1).mT @ table.mT
        grids = grids.view(len(grids), *rest, -1)
    return grids
