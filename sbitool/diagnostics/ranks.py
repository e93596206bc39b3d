"""Diagnostics that rank the truth among a posterior's draws: SBC, coverage and TARP."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._messages import check_count
from .._options import MOST_ROWS
from .._random import seeded
from .._tensors import Array, as_theta
from .._torch_settings import own_settings
from ..predictive.parts import MOST_FEATURES, host_parts, scaled_entries
from ..regression.ridge import Ridge
from .adapter import adapt
from .blocks import blocks, rows_per_block
from .pairs import Pairs, independent_rows, prepare_pairs


class Curve(NamedTuple):
    """For each credible level, the share of ``num_pairs`` truths inside the region of it."""

    levels: Tensor
    coverage: Tensor
    num_pairs: int


@own_settings
def sbc(
    posterior: object,
    theta: Array = None,
    x: Array = None,
    *,
    context: Array = None,
    num_posterior_samples: int = 1000,
    proposal: object = None,
    seed: int | None = None,
    show_progress_bars: bool = True,
) -> Tensor:
    """Simulation-based calibration (Talts et al., 2018): each truth's rank among the draws.

    Args:
        posterior: Anything with ``sample_batched(sample_shape, x)``.
        theta: True parameters, ``(n, d)``. By default those of the validation pairs.
        x: The data simulated from them, ``(n, *event)`` or a dict of such parts.
        context: What was known of each of them, likewise.
        num_posterior_samples: Draws for each pair.
        proposal: What ``theta`` was drawn from, if not the prior.
        seed: Decides the result, and leaves the global generators as they were.
        show_progress_bars: Whether long work shows its progress.

    Returns:
        ``(n, d)`` ranks from 0 to 1, with ties broken at random. They are exactly uniform
        under a calibrated posterior.
    """
    posterior = adapt(posterior)
    with seeded(seed, posterior.device):
        pairs = prepare_pairs(posterior, theta, x, context, proposal)
        found = blocks(posterior, pairs, _checked(num_posterior_samples), show_progress_bars)
        return torch.cat([block.ranks for block in found])


@own_settings
def coverage(
    posterior: object,
    theta: Array = None,
    x: Array = None,
    *,
    context: Array = None,
    num_posterior_samples: int = 1000,
    proposal: object = None,
    seed: int | None = None,
    show_progress_bars: bool = True,
) -> Curve:
    """Expected coverage (Hermans et al., 2022) of the joint highest-density regions.

    A posterior without ``log_prob_batched`` is judged by its ellipsoids instead. The
    arguments are those of ``sbc``.

    Returns:
        A curve with ``levels`` and ``coverage``, each ``(101,)``. They agree under a
        calibrated posterior; an overconfident one covers less.
    """
    posterior = adapt(posterior)
    with seeded(seed, posterior.device):
        pairs = prepare_pairs(posterior, theta, x, context, proposal)
        count = _checked(num_posterior_samples)
        found = blocks(posterior, pairs, count, show_progress_bars, heights=True)
        levels = torch.cat([block.levels for block in found])
    return as_curve(levels[independent_rows(pairs.theta)])


@own_settings
def tarp(
    posterior: object,
    theta: Array = None,
    x: Array = None,
    *,
    context: Array = None,
    references: Array = None,
    z_score_theta: bool = True,
    num_posterior_samples: int = 1000,
    proposal: object = None,
    seed: int | None = None,
    show_progress_bars: bool = True,
) -> Curve:
    """Coverage of balls around random points (TARP; Lemos et al., 2023). It needs no density.

    The other arguments are those of ``sbc``.

    Args:
        references: ``(n, d)`` centres, which may depend on ``x`` but not on ``theta``.
            By default they scatter around a linear regression of ``theta`` on ``x`` that leaves
            the pair out, so that a posterior which ignores ``x`` is off the diagonal.
        z_score_theta: Whether each parameter's distances are in units of its sd in ``theta``.

    Returns:
        A curve with ``levels`` and ``coverage``, which agree under a calibrated posterior.
    """
    posterior = adapt(posterior)
    with seeded(seed, posterior.device):
        pairs = prepare_pairs(posterior, theta, x, context, proposal)
        truth = pairs.theta.cpu().double()
        if references is None:
            centres = _references(pairs)
        else:
            centres = as_theta(references, truth.shape[1]).cpu().double()
        if centres.shape != truth.shape:
            raise ValueError(
                f"references has {len(centres)} rows; expected {len(truth)}, one per usable pair."
            )
        spread = truth.std(0, correction=0)
        scale = spread if z_score_theta else spread.max()
        scale = torch.where(scale > 0, scale, 1.0)
        count, levels = _checked(num_posterior_samples), []
        found = blocks(posterior, pairs, count, show_progress_bars)
        for block, around in zip(found, centres.split(rows_per_block(count)), strict=True):
            values = block.values
            centre, unit = (one.to(values.dtype).to(values.device) for one in (around, scale))
            # The squared distance less the truth's, in a form that keeps narrow posteriors' digits.
            steps = (values - values[0]) / unit
            levels.append(block.rank((steps * (steps + 2 * (values[0] - centre) / unit)).sum(-1)))
    return as_curve(torch.cat(levels)[independent_rows(pairs.theta)])


def _references(pairs: Pairs) -> Tensor:
    truth, rows = pairs.theta.cpu().double(), independent_rows(pairs.theta)
    features = scaled_entries(host_parts(pairs.data), MOST_FEATURES)
    errors = Ridge(features[rows]).robust(truth[rows])[2]
    # Another pair's error keeps the centre off the posterior's own, where a shift would hide.
    centres = truth[rows] - errors + errors[torch.randperm(len(rows))]
    # Rows that share a theta would give it away to each other, so they get another pair's theta.
    return truth[torch.randperm(len(truth))].index_copy(0, rows, centres)


def _checked(num_draws: int) -> int:
    return check_count("num_posterior_samples", num_draws, most=MOST_ROWS)


def as_curve(credible_levels: Tensor) -> Curve:
    """The coverage that ``(n,)`` credible levels of the truth amount to."""
    levels = torch.linspace(0, 1, 101, device=credible_levels.device)
    covered = (credible_levels[:, None] <= levels).float().mean(0)
    return Curve(levels, covered, len(credible_levels))
