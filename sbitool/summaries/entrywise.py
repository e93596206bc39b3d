"""The parameters that a likelihood of one entry finds most probable, as a summary."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._threads import side_by_side
from ..data import Dataset, Field, Layout
from ..regression.ridge import Ridge
from .entrywise_density import BLOCK, STAGES, EntryDensity
from .entrywise_inputs import Encoded, is_readable
from .summary import Pairs, Setting, Summary, register_summary

_ITERATIONS, _PILOT_ENTRIES = 20, 2**17
# The squared length of a last step, in sds for each parameter and for the root of the steps:
# the longer the series, the nearer is its log-likelihood to a parabola.
_SETTLED = 0.01


@register_summary
class Entrywise(Summary):
    """Approximate maximum likelihood: ``(n, 2 d)`` estimates of ``u``, and then their log sds.

    The errors of an ``EntryDensity`` add up over the steps, but the flow learns what its maximum is
    worth. That is found by BFGS, from the curvature of Berndt, Hall, Hall and Hausman (1974).
    """

    kind = "entrywise"
    cost = 100.0
    dear = is_likelihood = True
    pilot: Tensor

    def __init__(
        self, part: str, layout: Layout, dim: int, inputs: Sequence[Sequence[int]] | None = None
    ) -> None:
        super().__init__(part, layout, dim)
        self.density = EntryDensity(part, layout, dim, inputs)
        averages = len(self.density.read) + self.field.channels
        self.register_buffer("pilot", torch.zeros(averages + 1, dim))

    @classmethod
    def suits(cls, field: Field, layout: Layout) -> bool:
        return is_readable(field)

    def settings(self) -> dict[str, Setting]:
        return {"inputs": self.density.chosen}

    def fit(self, pairs: Pairs) -> None:
        if self.field.steps <= self.dim:
            raise ValueError("Its curvature needs more steps than there are parameters.")
        stages = 1 if pairs.trial else len(STAGES) - pairs.steering
        while self.density.stage < stages:
            self.density.learn(pairs.data, pairs.u, pairs.count)
        some = slice(min(pairs.count, max(100, _PILOT_ENTRIES // self.field.entries)))
        averages = _averages(self.density.encode(pairs.data[some]))
        self.pilot = Ridge(averages).weights(pairs.u[some])[0]

    def forward(self, rows: Dataset, guess: Tensor | None) -> Tensor:
        density, encoded = self.density, self.density.encode(rows)
        # Far from its own theta a series is unlike any that the network saw, so the start matters.
        if guess is None or self.field.ragged:
            guess = _averages(encoded) @ self.pilot[:-1] + self.pilot[-1]
        w = density.whitened(guess).nan_to_num()
        w, covariance = self._maximise(_within(w, density.radius), encoded)
        variances = (density.colouring * (covariance @ density.colouring)).sum(1).clamp(min=1e-20)
        return torch.cat([w @ density.colouring + density.middle, variances.log() / 2], 1)

    def _maximise(self, w: Tensor, rows: Encoded) -> tuple[Tensor, Tensor]:
        """Each row's maximum, and the covariance there. Rows drop out as they settle."""
        best, slope, information = self._posterior(w, rows)
        curvature, active = information, torch.arange(len(w), device=w.device)
        reach, settled = w.new_ones(len(w), 1), _SETTLED * self.dim * rows.seen.sum(1).sqrt()
        for _ in range(_ITERATIONS):
            move = _times(_inverse(curvature[active]), slope[active])
            unsettled = (move * slope[active]).sum(1) > settled[active]
            if not len(active := active[unsettled]):
                break
            move = _within(move[unsettled], reach[active])
            value, onward, spread = self._posterior(w[active] + move, rows.take(active))
            updated = _bfgs(curvature[active], move, slope[active] - onward)
            curvature, rose = curvature.index_copy(0, active, updated), value > best[active]
            cut = reach[active].where(rose[:, None], move.norm(dim=1, keepdim=True) / 2)
            reach = reach.index_copy(0, active, cut)
            w, best, slope, information = (
                old.index_copy(0, active[rose], new[rose])
                for old, new in zip(
                    (w, best, slope, information),
                    (w[active] + move, value, onward, spread),
                    strict=True,
                )
            )
        return w + _within(_times(_inverse(curvature), slope), reach), _inverse(information)

    def _posterior(self, w: Tensor, rows: Encoded) -> tuple[Tensor, Tensor, Tensor]:
        """Its log-density, gradient and curvature, under a normal prior like the pairs' own."""
        size, precision = max(1, BLOCK // rows.seen.shape[1]), self.density.precision
        blocks = (slice(start, start + size) for start in range(0, len(w), size))
        found = side_by_side(lambda some: self._scores(w[some], rows.take(some)), blocks)
        value, score, information = map(torch.cat, zip(*found, strict=True))
        pull = w @ precision
        return value - (pull * w).sum(1) / 2, score - pull, information + precision

    def _scores(self, w: Tensor, rows: Encoded) -> tuple[Tensor, Tensor, Tensor]:
        """The log-likelihood, its gradient, and the scatter of the steps' own gradients."""
        with torch.enable_grad():
            each = w[:, None, None].repeat(1, 1, rows.seen.shape[1], 1)
            each = each if each.requires_grad else each.requires_grad_()
            values = self.density.by_step(each, rows)[:, 0]
            wanted = rows.target.requires_grad
            scores = torch.autograd.grad(values.sum(), each, create_graph=wanted)[0]
        scores = scores[:, 0].nan_to_num(0, 0, 0)
        total, count = scores.sum(1), rows.seen.sum(1).clamp(min=1)[:, None, None]
        scatter = scores.mT @ scores - total[:, :, None] * total[:, None] / count
        return values.detach().sum(1), total, scatter


def _averages(rows: Encoded) -> Tensor:
    """``(n, k + channels)``: of each input, and the log of that of each target's size."""
    shares = rows.seen / rows.seen.sum(1, keepdim=True).clamp(min=1)
    sizes = ((rows.target.abs() * shares).sum(2) + 1e-6).log()
    return torch.cat([(rows.known * shares[..., None]).sum(1), sizes.T], 1)


def _within(vectors: Tensor, radius: Tensor) -> Tensor:
    return vectors * (radius / vectors.norm(dim=1, keepdim=True).clamp(min=1e-20)).clamp(max=1)


def _inverse(matrices: Tensor) -> Tensor:
    return torch.linalg.inv_ex(matrices)[0].nan_to_num(0, 0, 0)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


def _bfgs(curvature: Tensor, move: Tensor, change: Tensor) -> Tensor:
    """The update for a ``change`` of the gradient, with the damping of Powell (1978)."""
    expected = _times(curvature, move)
    bend, seen = ((one * move).sum(1, keepdim=True) for one in (expected, change))
    share = (0.8 * bend / (bend - seen).clamp(min=1e-20)).clamp(max=1)
    change = expected.lerp(change, share)
    added, removed = (
        one[:, :, None] * one[:, None] / (one * move).sum(1).clamp(min=1e-20)[:, None, None]
        for one in (change, expected)
    )
    return curvature + added - removed
