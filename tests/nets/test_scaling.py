import torch
from hypothesis import given
from hypothesis import strategies as st

from sbitool import Prior
from sbitool.adjustments.linear_start import LinearStart
from sbitool.adjustments.location import Location
from sbitool.adjustments.varying_start import VaryingStart
from sbitool.regression.ridge import Ridge
from sbitool.regression.scaling import Scaler


def scaled(x):
    scaler = Scaler(x.shape[1:])
    scaler.fit(x)
    return scaler(x)


@given(power=st.integers(-60, 60), offset=st.sampled_from([0, -30, 2459000.5]))
def test_units_do_not_matter(power, offset):
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)).double()
    torch.testing.assert_close(scaled((x + offset) * 10.0**power), scaled(x))


def test_a_skewed_positive_column_is_read_on_a_log_scale():
    logs = torch.randn(2000, 1).clamp(-1.5, 3)
    assert torch.corrcoef(torch.cat([scaled((3 * logs).exp()), logs], 1).T)[0, 1] > 0.995


def test_outliers_are_squashed_and_leave_the_rest_alone():
    x = torch.randn(1000, 1)
    wild = torch.cat([x, torch.tensor([[1e30], [-1e30]])])
    assert scaled(wild).abs().max() < 13
    torch.testing.assert_close(scaled(wild)[:1000], scaled(x), atol=0.05, rtol=0)


def test_the_ridge_errors_are_those_of_leaving_each_row_out():
    x = torch.randn(40, 3).double()
    u = x @ torch.randn(3, 1).double() + 1e-3 * torch.randn(40, 1)
    design = torch.nn.functional.pad(x, (0, 1), value=1.0)
    without_first = torch.linalg.lstsq(design[1:], u[1:]).solution
    error = Ridge(x).robust(u)[2][0]
    torch.testing.assert_close(error, u[0] - design[0] @ without_first, atol=3e-5, rtol=0)


def test_the_linear_start_is_the_gaussian_posterior():
    u = torch.randn(20_000, 2)
    start = LinearStart(2, 2)
    start.fit(u, u + torch.randn_like(u))
    torch.testing.assert_close(start.slope, torch.eye(2) / 2, atol=0.02, rtol=0)
    torch.testing.assert_close(start.colouring, torch.eye(2) * 0.5**0.5, atol=0.02, rtol=0)


def test_the_location_finds_a_noise_level():
    u = torch.randn(4000, 2)
    x = u[:, :1] * torch.linspace(-1, 1, 40) + 0.3 * (0.3 * u[:, 1:]).exp() * torch.randn(4000, 40)
    location, space = Location(2, 40), Prior(["normal(0, 1)"] * 2).bijection()
    location.fit(u[:3000], x[:3000], space, VaryingStart(2, 2))
    errors = location(x[3000:], space)[0][:, 1] - u[3000:, 1]
    least = (1 + 2 * 39 * 0.3**2) ** -0.5  # the posterior's sd, from the Fisher information
    assert errors.std() < 1.3 * least
