"""Gaps made in training rows, so that one network learns the posterior under any pattern."""

from __future__ import annotations

import torch
from torch import Tensor


def hide(x: Tensor, lengths: Tensor | None = None) -> Tensor:
    """``x (n, *event)`` with NaN in a random pattern for each row.

    A row loses a block, or all but a block, or whole slices along one axis, and independently
    of that it may lose scattered entries. ``lengths`` are those of padded rows.
    """
    count, event = len(x), x.shape[1:]

    def uniform(*shape: int) -> Tensor:
        shape = shape or (1,) * len(event)
        return torch.rand(count, *shape, device=x.device)

    def within(places: Tensor) -> Tensor:
        # Most blocks start or stop at an edge, as when a recording is cut off.
        first, second = uniform(), 5 * uniform() - 2
        return (places > first.minimum(second)) & (places < first.maximum(second))

    flat, cell = x.new_zeros(()), x.new_ones(())
    box = slices = torch.ones((), dtype=torch.bool, device=x.device)
    chosen_axis = (uniform() * len(event)).floor()
    for axis, side in enumerate(event):
        shape = [side if other == axis else 1 for other in range(len(event))]
        index = torch.arange(side, device=x.device).view(shape)
        own = axis == 0 and lengths is not None
        size = lengths.view(count, *[1] * len(event)) if own and lengths is not None else side
        cell = cell / size
        flat = flat + index * cell
        box = box & (within((index + 0.5) / size) | (uniform() < 0.3))
        slices = slices & ((uniform(*shape) < uniform()) | (chosen_axis != axis))
    kind = uniform()
    block = torch.where(uniform() < 0.5, box, within(flat + cell / 2)) ^ (kind < 0.05)
    hidden = torch.where(kind < 0.6, block, slices & (kind < 0.68))
    rate = (uniform() < torch.where(kind < 0.68, 0.1, 0.55)) * uniform()
    hidden = hidden | (uniform(*event) < rate) | x.isnan()
    # A row with nothing left would teach only the prior.
    spared = hidden.flatten(1).all(1).view_as(kind)
    return x.masked_fill(hidden & ~spared, torch.nan)
