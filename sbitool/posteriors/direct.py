"""Draws straight from the estimator, resampled where they carry weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._messages import listed, warn
from .target import Conditional

BLOCK = 2**15
_MOST_POOL = 2**16
_MOST_POOL_PER_DRAW, _MOST_POOL_PER_BLENDED_DRAW = 32, 16


def draw_directly(given: Conditional, count: int) -> tuple[Tensor, dict[str, Any]]:
    """``(m, count, d)`` draws of ``u``, and the diagnostics of any weights."""
    if not given.target.reweighted:
        u = given.estimator.draw(count, given.context)
        return u.nan_to_num(), {}
    # Repeats do little harm to a batch's intervals, and a user's likelihood may be dear.
    distinct = len(given) == 1 and given.target.log_likelihood is None
    least = max(4096 // len(given), 256)
    per_draw = _MOST_POOL_PER_BLENDED_DRAW if given.target.blend else _MOST_POOL_PER_DRAW
    u, sizes, log_means = resample(given.propose, count, least, distinct, per_draw)
    diagnostics = {"ess": sizes}
    if given.target.log_likelihood is not None:
        diagnostics["log_evidence"] = log_means
    return u.nan_to_num(), diagnostics


def resample(
    propose: Callable[[int], tuple[Tensor, Tensor]],
    count: int,
    least: int,
    distinct: bool,
    most_per_draw: int = _MOST_POOL_PER_DRAW,
) -> tuple[Tensor, Tensor, Tensor]:
    """Importance resampling from ``propose(r)``, which gives ``(m, r, d)`` and ``(m, r)``.

    The pool grows, up to a bound, until it is worth about twice the draws asked for, and with
    ``distinct`` until hardly a draw is repeated. Returns the draws, and for each of the ``m`` rows
    the pool's effective size and the log of its mean weight.
    """
    wanted = max(2 * count, least)
    pool, log_weights = propose(wanted)
    most = max(_MOST_POOL // len(pool), 4 * least, most_per_draw * count)
    while True:
        exact = log_weights.cpu().double()
        weights = exact.softmax(1).nan_to_num()
        sizes = (1 / weights.square().sum(1)).nan_to_num(posinf=0.0)
        worst, size = float(sizes.min()), pool.shape[1]
        repeats = distinct and (count * weights - 1).relu().sum() > 0.01 * count
        if (worst >= 0.75 * wanted and not repeats) or size >= most:
            break
        growth = min(max(wanted / max(worst, 1.0) - 1, 1.0 if repeats else 0.0), 4)
        extra = min(most - size, math.ceil(size * growth))
        more, more_log_weights = propose(extra)
        pool, log_weights = (
            torch.cat([pool, more], 1),
            torch.cat([log_weights, more_log_weights], 1),
        )
    # Systematic resampling repeats a draw only if it holds more than its share of the weight.
    weights[sizes == 0] = 1 / size
    points = (torch.randperm(count) + torch.rand(len(pool), 1, dtype=torch.float64)) / count
    index = torch.searchsorted(weights.cumsum(1), points, right=True).clamp(max=size - 1)
    draws = pool.gather(1, index.to(pool.device)[..., None].expand(-1, -1, pool.shape[-1]))
    return draws, sizes, exact.logsumexp(1) - math.log(size)


def warn_if_collapsed(sizes: Tensor, count: int) -> None:
    poor = sizes < max(min(count / 4, 200), 10)
    if poor.any():
        warn(
            f"The importance weights collapsed onto a few draws in row "
            f"{listed(poor.nonzero()[:, 0].tolist())}: the effective sample size is "
            f"{float(sizes.min()):.1f}. Do not trust these draws. Check the observation and the "
            "prior, or train on more simulations near the observation."
        )
