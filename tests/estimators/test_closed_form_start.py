"""When the regression that a posterior starts from gives way to the flow."""

import pytest
import torch

from sbitool import Prior, posterior_nn
from sbitool.estimators import PosteriorEstimator

TWO_NOISES = torch.tensor([[0.03], [0.03], [0.4]]).repeat(3000, 1)


@pytest.mark.parametrize(
    ("family", "noise", "rows", "kept"),
    [
        ("uniform(-1, 1)", TWO_NOISES, 9000, False),  # heavy tails, and so far from normal
        ("uniform(-1, 1)", TWO_NOISES[:2000], 2000, True),
        ("uniform(-1, 1)", 0.3, 9000, True),  # piled against the bounds: a skew, which it follows
        ("uniform(-1, 1)", 0.001, 9000, True),
        ("normal(0, 1)", 0.3, 9000, True),
    ],
)
def test_it_gives_way_only_if_rough_and_wide_with_ample_rows(family, noise, rows, kept):
    prior = Prior([family] * 3)
    theta = prior.sample((rows,), seed=0)
    x = theta + noise * torch.randn(rows, 3, generator=torch.Generator().manual_seed(1))
    untrained = PosteriorEstimator.from_pairs(posterior_nn(), theta, x, None, prior)
    widths = untrained.sample((4000,), torch.zeros(3), seed=0)[:, 0].std(0) / theta.std(0)
    assert (widths < 0.7).all() if kept else torch.allclose(widths, torch.ones(3), atol=0.05)
