"""Dense layers on a tile: ``TILE`` rows of a batch, stored feature by feature.

At these sizes a BLAS call spends its time packing and dispatching, so the products are ours.
Backward passes add to the gradients that are already there.
"""

from __future__ import annotations

from typing import Any

from .simd import (
    LANES,
    accumulate,
    advance,
    first_lanes,
    inner,
    load,
    sigmoid,
    splat,
    store,
    transpose_block,
)

TILE = 64


@inner
def _add_pair(c: Any, index: int, left: Any, right: Any, count: int) -> None:
    if count >= 2 * LANES:
        accumulate(c, index, left)
        accumulate(c, index + LANES, right)
    else:
        accumulate(c, index, first_lanes(left, count))
        accumulate(c, index + LANES, first_lanes(right, count - LANES))


@inner
def _add_product(
    c: Any, c_row: int, a: Any, a_row: int, a_step: int, b: Any, rows: int, depth: int, width: int
) -> None:
    """``c[r, :width] += sum_k a[r * a_row + k * a_step] * b[k, :width]``, 4 rows at a time."""
    for r in range(0, rows, 4):
        a0, a1 = advance(a, r * a_row), advance(a, min(r + 1, rows - 1) * a_row)
        a2, a3 = advance(a, min(r + 2, rows - 1) * a_row), advance(a, min(r + 3, rows - 1) * a_row)
        for column in range(0, width, 2 * LANES):
            l0 = l1 = l2 = l3 = r0 = r1 = r2 = r3 = splat(0.0)
            for k in range(depth):
                left, right = load(b, k * TILE + column), load(b, k * TILE + column + LANES)
                i = k * a_step
                l0, r0 = l0 + a0[i] * left, r0 + a0[i] * right
                l1, r1 = l1 + a1[i] * left, r1 + a1[i] * right
                l2, r2 = l2 + a2[i] * left, r2 + a2[i] * right
                l3, r3 = l3 + a3[i] * left, r3 + a3[i] * right
            corner, count = r * c_row + column, width - column
            _add_pair(c, corner, l0, r0, count)
            if r + 1 < rows:
                _add_pair(c, corner + c_row, l1, r1, count)
            if r + 2 < rows:
                _add_pair(c, corner + 2 * c_row, l2, r2, count)
            if r + 3 < rows:
                _add_pair(c, corner + 3 * c_row, l3, r3, count)


@inner
def linear(out: Any, x: Any, skip: Any, weights: Any, outputs: int, inputs: int) -> None:
    """``out = skip + W x + b``. Each row of ``weights`` ends with its bias."""
    for row in range(outputs):
        bias = weights[row * (inputs + 1) + inputs]
        for i in range(row * TILE, (row + 1) * TILE, LANES):
            store(out, i, load(skip, i) + bias)
    _add_product(out, TILE, weights, inputs + 1, 1, x, outputs, inputs, TILE)


@inner
def linear_input_gradient(d_x: Any, d_out: Any, weights: Any, outputs: int, inputs: int) -> None:
    _add_product(d_x, TILE, weights, 1, inputs + 1, d_out, inputs, outputs, TILE)


@inner
def linear_weight_gradient(
    d_weights: Any, d_out: Any, x: Any, scratch: Any, outputs: int, inputs: int
) -> None:
    for start in range(0, inputs, TILE):
        width = min(TILE, inputs - start)
        for feature in range(0, width, LANES):
            for row in range(0, TILE, LANES):
                source = advance(x, (start + feature) * TILE + row)
                transpose_block(source, advance(scratch, row * TILE + feature), TILE)
        target = advance(d_weights, start)
        _add_product(target, inputs + 1, d_out, TILE, 1, scratch, outputs, TILE, width)
    for row in range(outputs):
        total = splat(0.0)
        for i in range(row * TILE, (row + 1) * TILE, LANES):
            total += load(d_out, i)
        store(scratch, 0, total)
        bias = d_weights[row * (inputs + 1) + inputs]
        for lane in range(0, LANES, 4):
            bias += (scratch[lane] + scratch[lane + 1]) + (scratch[lane + 2] + scratch[lane + 3])
        d_weights[row * (inputs + 1) + inputs] = bias


@inner
def silu(out: Any, x: Any, size: int) -> None:
    for i in range(0, size * TILE, LANES):
        value = load(x, i)
        store(out, i, value * sigmoid(value))


@inner
def silu_gradient(d_x: Any, d_out: Any, x: Any, size: int) -> None:
    for i in range(0, size * TILE, LANES):
        value = load(x, i)
        gate = sigmoid(value)
        accumulate(d_x, i, load(d_out, i) * gate * (1.0 + value * (1.0 - gate)))


@inner
def product(out: Any, a: Any, b: Any, size: int) -> None:
    for i in range(0, size * TILE, LANES):
        store(out, i, load(a, i) * load(b, i))


@inner
def product_gradient(d_a: Any, d_b: Any, d_out: Any, a: Any, b: Any, size: int) -> None:
    for i in range(0, size * TILE, LANES):
        accumulate(d_a, i, load(d_out, i) * load(b, i))
        accumulate(d_b, i, load(d_out, i) * load(a, i))


@inner
def copy(out: Any, x: Any, size: int) -> None:
    for i in range(0, size * TILE, LANES):
        store(out, i, load(x, i))


@inner
def add(out: Any, x: Any, size: int) -> None:
    for i in range(0, size * TILE, LANES):
        accumulate(out, i, load(x, i))


@inner
def clear(out: Any, size: int) -> None:
    for i in range(0, size * TILE, LANES):
        store(out, i, 0.0)
