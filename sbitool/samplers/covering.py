"""An importance proposal for a thin and curved target, out into its tails."""

from __future__ import annotations

import numpy as np

from .importance import Scores
from .students import StudentMixture, fit_by_em, refined
from .weights import largest_step, normalised, systematic

_DRAWS, _PICKS = 16_000, 5000  # of a stage
_FIRST_SIZE, _MOST_SIZE, _POINTS_PER_AXIS = 8, 32, 11
_CUT = 0.01  # the share of the weights that are cut, so that a stray draw does not own a stage
_KEPT = 0.1  # the share of a stage's draws that its flattened weights are worth
_TILT, _SCOUTS, _DEFENSIVE = 3, 0.25, 0.1


def fit_cover(
    scores: Scores, start: StudentMixture, stages: int, rng: np.random.Generator
) -> StudentMixture | None:
    """Many components for one target ``p``, by population Monte Carlo (Cappé et al. 2008).

    They close in from a wide ``start`` on ``p * (2 + r**2) ** 3``, where ``r`` is the distance from
    the mean in sds. A fit to ``p`` itself would follow a curve only as far as most of the mass
    does, while the sds are made further out. ``None`` if so many ``stages`` do not get there.
    """
    dim, proposal, mixture, power = start.means.shape[-1], start, None, 0.0
    most = max(1, min(_MOST_SIZE, _PICKS // (_POINTS_PER_AXIS * (dim + 1))))
    for stage in range(stages):
        points, log_q = proposal.sample(_DRAWS, rng)
        log_weights = np.maximum(scores(points) - log_q, -1e30)
        whole = fit_by_em(_resampled(points, log_weights, rng)[0], 1, rng, 0)
        tilt = _TILT * np.log(2 + whole.distances(points)[:, 0])
        points, power = _resampled(points, log_weights + tilt, rng)
        size = min(_FIRST_SIZE * 2**stage, most)
        if mixture is None or mixture.weights.size < size:
            mixture = fit_by_em(points, size, rng, 3)
        mixture = refined(mixture, points, 2)
        # Wider copies fill the gaps between the components, and find where the curve goes on.
        scouts = StudentMixture(mixture.weights, mixture.means, 2 * mixture.covariances)
        proposal = mixture.beside(scouts, _SCOUTS).beside(start, _DEFENSIVE)
    return proposal if power > 0.5 else None


def _resampled(
    points: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """With the power to which the weights were flattened."""
    log_weights = np.minimum(log_weights, np.quantile(log_weights, 1 - _CUT))
    power = largest_step(log_weights, np.ones(1), _KEPT)
    return points[:, systematic(normalised(log_weights, power), rng, _PICKS)[0]], power[0]
