"""The units in which parameters are regressed."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sbitool import Prior
from sbitool.priors.units import Units
from sbitool.regression.ridge import Ridge


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(-40, 40), st.sampled_from([0, 2_460_000]))
def test_the_units_in_which_x_is_linear_win_and_map_back(power, offset):
    unit = 10.0**power
    families = [
        f"uniform({offset * unit}, {(offset + 1) * unit})",
        f"loguniform({unit}, {100 * unit})",
        "normal(0, 1)",
    ]
    prior = Prior(families)
    theta, space, units = prior.sample((300,), seed=0).double(), prior.bijection(), Units(3)
    u = space.unconstrain(theta)[0]
    x = torch.stack([theta[:, 0] / unit - offset, (theta[:, 1] / unit).log(), theta[:, 2]], 1)
    x += 1e-3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    t = units.fit(u, space, lambda t: Ridge(x).student(t)[1], len(x))
    assert (Ridge(x).student(t)[1].std(0) < 5e-3).all()
    torch.testing.assert_close(units.unbounded(t, space), u, atol=1e-3, rtol=0)
