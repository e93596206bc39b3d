"""Adaptive importance sampling, for targets that are dear and close to a few Gaussians.

The posterior of many trials is one. A fitted proposal then needs a few thousand evaluations in a
few large calls, where the slice sampler needs tens of thousands. But it may settle on one of
several modes, with weights that look perfect, so ``has_other_hills`` looks back at its path.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .students import StudentMixture, fit_students
from .weights import efficiency, largest_step, normalised, systematic

Scores = Callable[[np.ndarray], np.ndarray]  # from (m, n, d) to (m, n), with -inf for NaN

_MOST_STAGES = 30
_KEPT = 0.2  # the share of a stage's points that its flattened weights are worth
GOOD_EFFICIENCY = 0.5  # an efficiency that more stages would hardly raise
_DEFENSIVE = 0.15
# Below this, the weights have a tail that a few thousand draws do not show.
LEAST_EFFICIENCY = 0.15
_LEADS = 24  # of each stage
# A valley is this many nats deep, and this share of the climb: a learned density has ripples.
_DEPTH, _SHARE_OF_CLIMB = 2.0, 0.25


class Fitted(NamedTuple):
    """A ``proposal``, the resampled ``points (m, n, d)`` that it fits, and the share ``(m,)`` of
    the last stage's draws that their weights were worth. ``leads (m, k, d)`` has some of each
    stage's points."""

    proposal: StudentMixture
    points: np.ndarray
    efficiency: np.ndarray
    leads: np.ndarray


def stage_size(dim: int) -> int:
    """Points that are enough to fit a proposal for one target."""
    return 200 + 60 * dim


def fit_proposal(
    scores: Scores,
    shape: tuple[int, int, int],
    rng: np.random.Generator,
    enough: float = GOOD_EFFICIENCY,
    start: StudentMixture | None = None,
) -> Fitted:
    """Move a mixture to each of ``m`` targets, with ``(m, n, d)`` points a stage.

    Each stage fits ``q ** (1 - a) * p ** a``, with the largest ``a`` that the weights allow. It
    stops once the median efficiency is ``enough``, or nothing improves, as with noisy ``scores``.
    It begins at N(0, I), or at a ``start`` that keeps a share, to bound the weights in the tails.
    """
    targets, count, dim = shape
    proposal, whole, stalled = start or StudentMixture.standard(targets, dim), 0, 0
    leads, best = [], np.full(targets, -np.inf)
    for _ in range(_MOST_STAGES):
        points, log_q = proposal.sample(count, rng)
        log_weights = np.maximum(scores(points) - log_q, -1e30)
        power = largest_step(log_weights, np.ones(targets), _KEPT)
        picks = systematic(normalised(log_weights, power), rng)
        points = np.take_along_axis(points, picks[..., None], 1)
        leads.append(points[:, np.linspace(0, count - 1, _LEADS).astype(int)])
        # Copies of a point lie side by side, so those that choose the mixture's size are new.
        proposal, worth = fit_students(points, rng, least=60), efficiency(log_weights)
        proposal = proposal if start is None else proposal.beside(start, _DEFENSIVE)
        height = np.take_along_axis(log_weights, picks, 1).mean(1)
        stalled, best = 0 if (height > best).any() else stalled + 1, np.maximum(best, height)
        whole += np.quantile(power, 0.1) == 1
        if max(whole, stalled) >= 3 or (whole and np.median(worth) >= enough):
            break
    return Fitted(proposal, points, worth, np.concatenate(leads, 1))


def has_other_hills(scores: Scores, fitted: Fitted) -> np.ndarray:
    """``(m,)``: whether a valley lies on the straight way from some lead to the highest one.

    This is the hill-valley test of Ursem (1999). A target with convex contours has no such valley.
    """
    leads, heights = fitted.leads, np.maximum(scores(fitted.leads), -1e30)
    summit = leads[np.arange(len(leads)), heights.argmax(1), None]
    ways = np.concatenate([leads + share * (summit - leads) for share in (0.3, 0.55)], 1)
    lowest = scores(ways).reshape(len(leads), 2, -1).min(1)
    climb = heights.max(1, keepdims=True) - heights
    return (heights - lowest > _DEPTH + _SHARE_OF_CLIMB * climb).any(1)


def independence_chains(
    scores: Scores, proposal: StudentMixture, steps: int, chains: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Metropolis chains ``(steps, chains, m, d)`` through fresh draws, and the draws' efficiency.

    They use the weights about as well as resampling does, and their R-hat and ESS mean something.
    """
    points, log_q = proposal.sample(steps * chains, rng)
    log_weights = np.maximum(scores(points) - log_q, -1e30)
    targets = np.arange(len(points))[:, None]
    here = systematic(normalised(log_weights), rng)
    here, visited = here[:, rng.permutation(steps * chains)[:chains]], []
    for offered in np.arange(steps * chains).reshape(steps, chains):
        gain = log_weights[:, offered] - log_weights[targets, here]
        visited.append(
            here := np.where(gain > -rng.standard_exponential(gain.shape), offered, here)
        )
    return points[targets, np.stack(visited)].swapaxes(1, 2), efficiency(log_weights)
