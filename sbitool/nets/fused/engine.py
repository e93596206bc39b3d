"""Runs a program through the kernels, as one differentiable torch operation."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..program import Op, Program
from . import passes
from .dense import TILE


def _aligned(*shape: int) -> np.ndarray:
    """Uninitialised floats that start on a cache line, as torch's do and NumPy's may not."""
    return torch.empty(shape, dtype=torch.float32).numpy()


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


class Engine:
    """A program laid out for the kernels."""

    def __init__(self, program: Program) -> None:
        self.program = program
        sizes = [program.context_size, program.z_size, *(step.size for step in program.steps)]
        starts = list(accumulate(sizes, initial=1))
        static = [True, False]
        table, bins = [], 0
        for number, (op, inputs, size, layer) in enumerate(program.steps, start=2):
            static.append(all(static[value.source] for value in inputs))
            at = starts[number] * TILE
            sources = [(starts[value.source] + value.start) * TILE for value in inputs]
            if op is Op.JOIN:
                for source, value in zip(sources, inputs, strict=True):
                    table.append([op, static[-1], at, source, 0, value.size, 0, 0])
                    at += value.size * TILE
                continue
            depth = (inputs[1].size // size + 1) // 3 if op is Op.SPLINE else inputs[0].size
            bins = max(bins, depth) if op is Op.SPLINE else bins
            offset = program.layers[layer].offset if layer else 0
            table.append([op, static[-1], at, *(sources + [0])[:2], size, depth, offset])
        self.steps = np.array(table, dtype=np.int64)
        # Whole vectors are read and written past the end of a step, so every buffer has slack.
        self.tile_size = (starts[-1] + TILE) * TILE
        self.scratch_size = max(TILE, bins) * TILE

    def __call__(self, weights: Tensor, context: Tensor, z: Tensor) -> Tensor:
        if torch.is_grad_enabled() and any(t.requires_grad for t in (weights, context, z)):
            return _Differentiable.apply(self, weights, context, z)
        return self.forward(weights, context, z, keep=False)[0]

    def forward(
        self, weights: Tensor, context: Tensor, z: Tensor, keep: bool
    ) -> tuple[Tensor, np.ndarray]:
        """The result, and the workspace: with ``keep`` it holds all that ``backward`` needs."""
        members, (_, count, repeats, z_size) = weights.shape[0], z.shape
        rows, size = count * repeats, self.program.steps[-1].size
        tiles = _aligned(*((members, -(-rows // TILE)) if keep else (1, 1)), self.tile_size)
        out = np.zeros((members, rows, size), np.float32)
        flat, contexts, scratch = _array(weights), _array(context), _aligned(self.scratch_size)
        points = _array(z).reshape(z.shape[0], rows, z_size)
        for member in range(members):
            own, workspace = points[member % len(points)], tiles[member % len(tiles)]
            passes.forward(
                self.steps,
                flat[member],
                contexts,
                own,
                out[member],
                workspace,
                scratch,
                self.program.inverse,
            )
        return torch.from_numpy(out.reshape(members, count, repeats, size)), tiles

    def backward(
        self, inputs: tuple[Tensor, ...], wanted: tuple[bool, ...], tiles: np.ndarray, d_out: Tensor
    ) -> list[Tensor | None]:
        """The gradients of those ``inputs`` (weights, context, z) that are ``wanted``."""
        weights, context, z = inputs
        members, size = weights.shape
        flat, d_rows = _array(weights), _array(d_out).reshape(members, -1, d_out.shape[-1])
        d_weights = np.zeros((members * size + TILE) * wanted[0], np.float32)
        d_context = np.zeros((context.shape[0] * wanted[1], context.shape[1]), np.float32)
        d_z = np.zeros((z.shape[0], d_rows.shape[1] * wanted[2], z.shape[-1]), np.float32)
        d_tile, scratch = _aligned(self.tile_size), _aligned(self.scratch_size)
        for member in range(members):
            gradients = d_weights[member * size :], d_context, d_z[member % len(d_z)]
            passes.backward(
                self.steps, flat[member], tiles[member], d_rows[member], *gradients, d_tile, scratch
            )
        results = d_weights[: members * size], d_context, d_z
        return [
            torch.from_numpy(result.reshape(tensor.shape)) if want else None
            for result, tensor, want in zip(results, inputs, wanted, strict=True)
        ]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, weights: Tensor, context: Tensor, z: Tensor) -> Tensor:
        out, ctx.tiles = engine.forward(weights, context, z, keep=True)
        # Saving the parameter itself would stop a module from moving while this graph lives.
        ctx.engine, ctx.weights = engine, weights
        ctx.save_for_backward(weights.detach(), context, z)
        return out

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> Any:
        inputs, wanted = (ctx.weights, *ctx.saved_tensors[1:]), ctx.needs_input_grad[1:]
        if not torch.is_grad_enabled():
            return None, *ctx.engine.backward(inputs, wanted, ctx.tiles, *d_out)
        # A second derivative will follow, and only torch can give that.
        out = ctx.engine.program.run_in_torch(*inputs)
        asked = [tensor for tensor, want in zip(inputs, wanted, strict=True) if want]
        gradients = iter(torch.autograd.grad(out, asked, d_out, create_graph=True))
        return None, *(next(gradients) if want else None for want in wanted)
