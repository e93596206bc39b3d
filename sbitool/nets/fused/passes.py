"""The two kernels: a program's forward pass and its backward pass, tile by tile.

A tile's workspace has one line of ``TILE`` floats per feature: the log-determinant, the context,
``z``, then each step's result. ``engine.py`` lays it out, and writes the table of steps.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..program import Op
from . import bijections, dense
from .dense import TILE
from .simd import address, advance, inner, kernel

LINEAR, SILU, PRODUCT, JOIN, AFFINE, SHEAR, SPLINE, NORMAL = map(int, Op)
# Numba would compile each callee again for a literal 1.
ONE = np.int64(1)


@inner
def _read_rows(lines: Any, rows: Any, size: int, first: int, count: int, repeats: int) -> None:
    """Fill a tile from ``count`` rows; the lanes beyond them repeat the last."""
    for lane in range(TILE):
        row = advance(rows, (first + min(lane, count - 1)) // repeats * size)
        for feature in range(size):
            lines[feature * TILE + lane] = row[feature]


@inner
def _add_to_rows(rows: Any, lines: Any, size: int, first: int, count: int, repeats: int) -> None:
    for lane in range(count):
        row = advance(rows, (first + lane) // repeats * size)
        for feature in range(size):
            row[feature] += lines[feature * TILE + lane]


@kernel
def forward(
    steps: Any, weights: Any, context: Any, z: Any, out: Any, tiles: Any, scratch: Any, inverse: Any
) -> None:
    """Add one member's result to ``out``. A single tile is reused; more keep every step's."""
    rows, repeats = len(z), len(z) // len(context)
    context_size, z_size = context.shape[1], z.shape[1]
    loaded = -1
    for first in range(0, rows, TILE):
        count = min(TILE, rows - first)
        lines = advance(address(tiles), first // TILE % len(tiles) * tiles.shape[1])
        # An observation is encoded once: a tile within the last tile's context keeps that work.
        same = len(tiles) == 1 and loaded == (first + count - 1) // repeats
        loaded = first // repeats
        if not same:
            _read_rows(advance(lines, TILE), address(context), context_size, first, count, repeats)
        z_lines = advance(lines, (1 + context_size) * TILE)
        _read_rows(z_lines, address(z), z_size, first, count, ONE)
        dense.clear(lines, ONE)
        for index in range(len(steps)):
            op, static, at, a_at, b_at, size, depth, offset = steps[index]
            if same and static:
                continue
            y, a, b = advance(lines, at), advance(lines, a_at), advance(lines, b_at)
            if op == LINEAR:
                if b_at == 0:
                    dense.clear(y, size)
                dense.linear(y, a, b if b_at else y, advance(address(weights), offset), size, depth)
            elif op == SILU:
                dense.silu(y, a, size)
            elif op == PRODUCT:
                dense.product(y, a, b, size)
            elif op == JOIN:
                dense.copy(y, a, size)
            elif op == AFFINE:
                bijections.affine(y, lines, a, b, size, inverse)
            elif op == SHEAR:
                bijections.shear(y, a, b, size, inverse)
            elif op == SPLINE:
                bijections.spline(y, lines, a, b, address(scratch), size, depth, inverse)
            else:
                bijections.normal(y, lines, a, depth)
        result = advance(lines, steps[-1, 2])
        _add_to_rows(address(out), result, out.shape[1], first, count, ONE)


@kernel
def backward(
    steps: Any,
    weights: Any,
    tiles: Any,
    d_out: Any,
    d_weights: Any,
    d_context: Any,
    d_z: Any,
    d_tile: Any,
    scratch: Any,
) -> None:
    """Add one member's gradients; those given as arrays with no rows are not wanted."""
    rows, out_size = d_out.shape
    context_size, z_size = d_context.shape[1], d_z.shape[1]
    d_lines = address(d_tile)
    z_at = (1 + context_size) * TILE
    for first in range(0, rows, TILE):
        count = min(TILE, rows - first)
        lines = advance(address(tiles), first // TILE * tiles.shape[1])
        dense.clear(d_lines, len(d_tile) // TILE)
        d_result = advance(d_lines, steps[-1, 2])
        for lane in range(count):
            for feature in range(out_size):
                d_result[feature * TILE + lane] = d_out[first + lane, feature]
        for index in range(len(steps) - 1, -1, -1):
            op, _, at, a_at, b_at, size, depth, offset = steps[index]
            y, a, b = advance(lines, at), advance(lines, a_at), advance(lines, b_at)
            d_y, d_a, d_b = advance(d_lines, at), advance(d_lines, a_at), advance(d_lines, b_at)
            if op == LINEAR:
                if b_at:
                    dense.add(d_b, d_y, size)
                if a_at >= z_at or len(d_context):
                    matrix = advance(address(weights), offset)
                    dense.linear_input_gradient(d_a, d_y, matrix, size, depth)
                if len(d_weights):
                    matrix = advance(address(d_weights), offset)
                    dense.linear_weight_gradient(matrix, d_y, a, address(scratch), size, depth)
            elif op == SILU:
                dense.silu_gradient(d_a, d_y, a, size)
            elif op == PRODUCT:
                dense.product_gradient(d_a, d_b, d_y, a, b, size)
            elif op == JOIN:
                dense.add(d_a, d_y, size)
            elif op == AFFINE:
                bijections.affine_gradient(d_a, d_b, d_y, d_lines, y, b, size)
            elif op == SHEAR:
                bijections.shear_gradient(d_a, d_b, d_y, a, b, size)
            elif op == SPLINE:
                shape = size, depth
                bijections.spline_gradient(d_a, d_b, d_y, d_lines, a, b, address(scratch), shape)
            else:
                bijections.normal_gradient(d_a, d_lines, d_y, a, depth)
        if len(d_context):
            repeats = rows // len(d_context)
            source = advance(d_lines, TILE)
            _add_to_rows(address(d_context), source, context_size, first, count, repeats)
        if len(d_z):
            _add_to_rows(address(d_z), advance(d_lines, z_at), z_size, first, count, ONE)
