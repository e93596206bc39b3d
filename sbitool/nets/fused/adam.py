"""The optimiser's step in one pass over the weights; ``training/optimizer.py`` has the formula."""

from __future__ import annotations

from typing import Any

import numpy as np

from .simd import LANES, address, kernel, load, splat, sqrt, store, where


@kernel
def adam_step(state: Any, gradient: Any, rates: Any, clip: float, momentum: float) -> None:
    """``gradient`` and the rows of ``state`` are padded to whole vectors."""
    weights, first, second = address(state[0]), address(state[1]), address(state[2])
    average, gradients = address(state[3]), address(gradient)
    step, shrink, forget, averaging = rates[0], rates[1], rates[2], rates[3]
    squares, lanes = splat(0.0), np.empty(LANES, np.float32)
    for i in range(0, len(gradient), LANES):
        squares += load(gradients, i) * load(gradients, i)
    store(address(lanes), 0, squares)
    norm = np.sqrt(lanes.sum())
    if not np.isfinite(norm):
        return
    scale = min(1.0, clip / (norm + 1e-12))
    for i in range(0, len(gradient), LANES):
        value = load(gradients, i) * scale
        mean = momentum * load(first, i) + (1 - momentum) * value
        square = load(second, i) + forget * (value * value - load(second, i))
        weight = shrink * load(weights, i) - step * mean / (sqrt(square) + 1e-8)
        # Moments that fade into subnormal numbers slow some processors a hundredfold.
        store(first, i, where(square < 1e-30, 0.0, mean))
        store(second, i, where(square < 1e-30, 0.0, square))
        store(weights, i, weight)
        store(average, i, load(average, i) + averaging * (weight - load(average, i)))
