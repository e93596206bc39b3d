"""An importance proposal for a thin and curved target, out into its tails."""

from __future__ import annotations

import numpy as np

from .importance import Scores
from .students import StudentMixture, fit_by_em, refined
from .weights import normalised, systematic

_DRAWS, _PICKS = 16_000, 5000  # of a stage
_FIRST_SIZE, _MOST_SIZE, _POINTS_PER_AXIS = 8, 32, 11
_CUT = 0.01  # the share of the weights that are cut, so that a stray draw does not own a stage
_TILT, _DEFENSIVE = 3, 0.1


def cover(
    scores: Scores, start: StudentMixture, stages: int, rng: np.random.Generator
) -> StudentMixture:
    """Many components for one target ``p``, by population Monte Carlo (Cappé et al. 2008).

    They are fitted to ``p * (2 + r**2) ** 3``, where ``r`` is the distance from its mean in sds.
    A fit to ``p`` itself would follow a curve only as far as most of the mass does, while the sds
    are made further out.
    """
    dim, proposal, mixture = start.means.shape[-1], start, None
    most = max(1, min(_MOST_SIZE, _PICKS // (_POINTS_PER_AXIS * (dim + 1))))
    for stage in range(stages):
        points, log_q = proposal.sample(_DRAWS, rng)
        log_weights = np.maximum(scores(points) - log_q, -1e30)
        whole = fit_by_em(_resampled(points, log_weights, rng), 1, rng, 0)
        tilt = _TILT * np.log(2 + whole.distances(points)[:, 0])
        points = _resampled(points, log_weights + tilt, rng)
        size = min(_FIRST_SIZE * 2**stage, most)
        if mixture is None or mixture.weights.size < size:
            mixture = fit_by_em(points, size, rng, 3)
        mixture = refined(mixture, points, 2)
        proposal = mixture.beside(start, _DEFENSIVE)
    return proposal


def _resampled(points: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    weights = normalised(np.minimum(log_weights, np.quantile(log_weights, 1 - _CUT)))
    return points[:, systematic(weights, rng, _PICKS)[0]]
