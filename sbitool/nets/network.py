"""Modules whose weights are one flat tensor, with a row for each member of an ensemble."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .program import Op, Program, Value

if TYPE_CHECKING:
    from .fused.engine import Engine


class Network(nn.Module):
    """Weights, and the programs that use them: fused on the CPU, in plain torch elsewhere."""

    def __init__(self, *programs: Program, members: int = 1) -> None:
        super().__init__()
        self.programs, self.members = programs, members
        self.weights = nn.Parameter(programs[0].initial_weights(members))
        self._engines: dict[int, Engine] = {}

    def run(self, context: Tensor, z: Tensor | None = None, program: int = 0) -> Tensor:
        """``context (m, c)`` and ``z (1 or members, m, r, d)`` give ``(members, m, r, size)``."""
        weights = self.weights
        z = context.new_empty(1, context.shape[0], 1, 0) if z is None else z
        steps = self.programs[program]
        # The kernels index raw memory, so nothing of another shape may reach them.
        expected = (z.shape[1], steps.context_size), steps.z_size
        if (context.shape, z.shape[3]) != expected or z.shape[0] not in (1, self.members):
            raise ValueError(
                f"The network got a context of shape {tuple(context.shape)} and points of shape "
                f"{tuple(z.shape)}; expected {steps.context_size} and {steps.z_size} features."
            )
        fusable = all(t.is_cpu and t.dtype == torch.float32 for t in (weights, context, z))
        if not fusable or 0 in z.shape[:3]:
            return steps.run_in_torch(weights, context, z)
        if program not in self._engines:
            from .fused.engine import Engine

            self._engines[program] = Engine(steps)
        return self._engines[program](weights, context, z)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_engines": {}}


def residual_trunk(program: Program, x: Value, hidden: int, blocks: int) -> Value:
    """Add gated residual blocks on ``x``, each starting as the identity."""
    state = program.linear("trunk", x, hidden)
    for block in range(blocks):
        both = program.linear(f"trunk.{block}.in", state, 2 * hidden)
        gate = program.silu(both.part(0, hidden))
        gated = program.add(Op.PRODUCT, gate, both.part(hidden, 2 * hidden))
        state = program.linear(f"trunk.{block}.out", gated, hidden, skip=state, gain=0.1)
    return state


class ResidualMLP(Network):
    """A residual network from ``(..., inputs)`` to ``(members, ..., outputs)``."""

    def __init__(
        self, inputs: int, outputs: int, hidden: int = 64, blocks: int = 2, members: int = 1
    ) -> None:
        program = Program(inputs)
        features = program.silu(residual_trunk(program, program.context, hidden, blocks))
        program.linear("head", features, outputs, gain=0.1)
        super().__init__(program, members=members)

    def forward(self, x: Tensor) -> Tensor:
        out = self.run(x.reshape(-1, x.shape[-1]))
        return out.reshape(self.members, *x.shape[:-1], out.shape[-1])
