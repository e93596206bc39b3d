"""The neural spline flow."""

from __future__ import annotations

import torch
from torch import Tensor

from .network import Network, residual_trunk
from .program import Op, Program, Value

K = dict(trunk=48, blocks=2, layers=2, full=1)


class SplineFlow(Network):
    def __init__(
        self, dim: int, context: int, hidden: int, transforms: int, bins: int, members: int = 1
    ) -> None:
        self.dim, self.hidden, self.transforms, self.bins = dim, hidden, transforms, bins
        density = Program(context, dim)
        sampler = Program(context, dim, inverse=True, layers=density.layers)
        density.add(Op.NORMAL, self._write(density), size=1)
        self._write(sampler)
        super().__init__(density, sampler, members=members)

    def log_prob(self, z: Tensor, context: Tensor) -> Tensor:
        return self.run(context, z[None]).squeeze(-1)

    def sample(self, count: int, context: Tensor) -> Tensor:
        noise = torch.randn(self.members, len(context), count, self.dim, device=context.device)
        return self.run(context, noise, program=1)

    def _write(self, program: Program) -> Value:
        state = residual_trunk(program, program.context, K["trunk"], K["blocks"])
        features = program.silu(state)
        z = program.z
        stages = [-1, *range(self.transforms)]
        for stage in reversed(stages) if program.inverse else stages:
            z = (
                self._gaussian(program, z, features)
                if stage < 0
                else self._coupling(program, z, features, stage)
            )
        return z

    def _gaussian(self, program: Program, z: Value, features: Value) -> Value:
        dim = self.dim
        skip = program.linear("skip", program.context, 2 * dim, gain=0)
        steps = [(Op.AFFINE, program.linear("affine", features, 2 * dim, skip=skip, gain=0))]
        if dim > 1:
            source = features if K["full"] else features.part(0, 0)
            steps.append((Op.SHEAR, program.linear("shear", source, dim * (dim - 1) // 2, gain=0)))
            if K.get("post", 1):
                steps.append((Op.AFFINE, program.linear("rescale", source, 2 * dim, gain=0)))
        for op, raw in reversed(steps) if program.inverse else steps:
            z = program.add(op, z, raw)
        return z

    def _coupling(self, program: Program, z: Value, features: Value, stage: int) -> Value:
        dim, name = self.dim, f"coupling.{stage}"
        kept = dim // 2
        moved = dim - kept
        if dim > 1:
            mixing = program.linear(
                f"{name}.mix", features.part(0, 0), dim * (dim - 1) // 2, gain=0
            )
        if program.inverse:
            z = program.add(Op.SHEAR, z, mixing) if dim > 1 else z
            active, passive = z.part(0, moved), z.part(moved, dim)
        else:
            passive, active = z.part(0, kept), z.part(kept, dim)
        hidden = program.linear(f"{name}.context", features, self.hidden)
        if kept:
            hidden = program.linear(
                f"{name}.in", passive, self.hidden, skip=hidden, gain=K.get("zg", 1)
            )
        for layer in range(1, K["layers"]):
            hidden = program.linear(
                f"{name}.{layer}",
                program.silu(hidden),
                self.hidden,
                skip=hidden if K.get("res") else None,
            )
        size = moved * (3 * self.bins - 1)
        extra = 2 * moved if K.get("aff") else 0
        raw = program.linear(f"{name}.out", program.silu(hidden), size + extra, gain=0)
        steps = [(Op.AFFINE, raw.part(size, size + extra))] if extra else []
        steps.append((Op.SPLINE, raw.part(0, size)))
        for op, r in reversed(steps) if program.inverse else steps:
            active = program.add(op, active, r)
        if dim == 1:
            return active
        if program.inverse:
            return program.join(passive, active)
        return program.add(Op.SHEAR, program.join(active, passive), mixing)
