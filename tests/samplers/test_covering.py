"""A proposal for a thin, curved sheet, against its exact tails."""

import numpy as np
import pytest

from sbitool.diagnostics.doubts import THIN
from sbitool.samplers.covering import cover
from sbitool.samplers.importance import fit_proposal
from sbitool.samplers.weights import efficiency, normalised, pareto_k


def sheet(points):
    """The first coordinate is a standard normal, and the others follow it closely."""
    first = points[..., 0]
    curve = np.stack([first**2 / 2, np.sin(2 * first), np.exp(first / 2)], -1)
    return -(first**2) / 2 - (((points[..., 1:] - curve) / 0.05) ** 2).sum(-1) / 2


def test_it_follows_a_curve_into_its_tails():
    rng = np.random.default_rng(0)
    start = fit_proposal(sheet, (1, 1000, 4), rng).proposal
    points, log_q = cover(sheet, start, 16, rng).sample(40_000, rng)
    log_weights = sheet(points) - log_q
    assert efficiency(log_weights) > THIN and pareto_k(log_weights[0]) < 0.5
    weights, first = normalised(log_weights)[0], points[0, :, 0]
    assert weights @ (abs(first) > 3) == pytest.approx(0.0027, rel=0.15)
    assert weights @ first**4 == pytest.approx(3, rel=0.05)
