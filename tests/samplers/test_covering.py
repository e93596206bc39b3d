"""A proposal for a thin, curved sheet, against its exact tails."""

from functools import partial

import numpy as np
import pytest

from sbitool.samplers.covering import fit_cover
from sbitool.samplers.students import StudentMixture
from sbitool.samplers.weights import normalised


def sheet(points, width=0.15):
    """The first coordinate is a standard normal, and the others follow it closely."""
    first = points[..., 0]
    curve = np.stack([first**2 / 2, np.sin(2 * first), np.exp(first / 2)], -1)
    return -(first**2) / 2 - (((points[..., 1:] - curve) / width) ** 2).sum(-1) / 2


def test_it_follows_a_curve_into_its_tails():
    rng = np.random.default_rng(0)
    points, log_q = fit_cover(sheet, StudentMixture.standard(1, 4), 22, rng).sample(100_000, rng)
    weights, first = normalised(sheet(points) - log_q)[0], points[0, :, 0]
    assert weights @ (abs(first) > 3) == pytest.approx(0.0027, rel=0.15)
    assert weights @ first**4 == pytest.approx(3, rel=0.05)


def test_it_gives_up_where_its_stages_do_not_reach_the_target():
    start, rng = StudentMixture.standard(1, 4), np.random.default_rng(0)
    assert fit_cover(partial(sheet, width=1e-4), start, 3, rng) is None
