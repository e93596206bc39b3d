"""The spline in plain torch, in the kernel and in nflows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nflows.transforms.splines import unconstrained_rational_quadratic_spline

from sbitool.nets.bijections import BOUND, MIN_BIN, SLOPE_OFFSET, spline
from sbitool.nets.fused.engine import Engine
from sbitool.nets.program import Op, Program


def in_kernel(z, raw, inverse=False):
    """The values, and in the forward direction the log-derivatives, of (n, 1) points."""
    results = []
    for with_density in (False, True):
        program = Program(raw.shape[-1], 1, inverse=inverse)
        value = program.add(Op.SPLINE, program.z, program.context)
        if with_density:
            program.add(Op.NORMAL, value, size=1)
        results.append(Engine(program)(torch.zeros(1, 1), raw[:, 0], z[None, :, None])[0, :, 0])
    out, log_density = results
    return out, log_density - torch.distributions.Normal(0, 1).log_prob(out)


def in_nflows(z, raw, inverse=False):
    widths, heights, slopes = raw.split((raw.shape[-1] + 1) // 3, -1)
    return unconstrained_rational_quadratic_spline(
        z, widths, heights, slopes + SLOPE_OFFSET, inverse=inverse, tail_bound=BOUND
    )


def problem(seed, bins, spread=1.0, count=150):
    generator = torch.Generator().manual_seed(seed)
    z = 2.5 * torch.randn(count, 1, generator=generator)
    return z, spread * torch.randn(count, 1, 3 * bins - 1, generator=generator)


@pytest.mark.parametrize("ours", [spline, in_kernel])
@given(seed=st.integers(0, 2**31), bins=st.integers(2, 20))
def test_values_and_gradients_match_nflows(ours, seed, bins):
    results = []
    for function, dtype in (ours, torch.float32), (in_nflows, torch.float64):
        z, raw = (tensor.to(dtype).requires_grad_() for tensor in problem(seed, bins, 0.6))
        out, log_slope = function(z, raw)
        gradients = torch.autograd.grad((out.sin() + 0.3 * log_slope).sum(), (z, raw))
        results.append([tensor.float() for tensor in (out, log_slope, *gradients)])
    torch.testing.assert_close(results[0][:2], results[1][:2], atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(results[0][2:], results[1][2:], atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("ours", [spline, in_kernel])
@given(seed=st.integers(0, 2**31), bins=st.integers(2, 20))
def test_the_inverse_matches_nflows(ours, seed, bins):
    z, raw = problem(seed, bins, 0.6)
    exact = in_nflows(z.double(), raw.double(), inverse=True)[0].float()
    torch.testing.assert_close(ours(z, raw, inverse=True)[0], exact, atol=2e-4, rtol=0)


@given(seed=st.integers(0, 2**31), spread=st.floats(0, 3))
def test_the_inverse_undoes_it(seed, spread):
    z, raw = (tensor.double() for tensor in problem(seed, 10, spread))
    out, forward = spline(z, raw)
    back, backward = spline(out, raw, inverse=True)
    torch.testing.assert_close((back, backward), (z, -forward), atol=1e-5, rtol=0)


@pytest.mark.parametrize("ours", [spline, in_kernel])
def test_a_wild_spline_inverts_everywhere_and_at_its_knots(ours):
    z, raw = problem(0, 10, spread=10, count=100_000)
    heights = 2 * BOUND * (MIN_BIN + (1 - 10 * MIN_BIN) * raw[:1000, 0, 10:20].softmax(-1))
    knots = torch.nn.functional.pad(heights.cumsum(-1), (1, 0)) - BOUND
    beside = [knots.nextafter(torch.tensor(side * 9.0)) for side in (-1, 1)]
    near = torch.cat([knots, *beside], 1)
    z = torch.cat([z, near.reshape(-1, 1)])
    raw = torch.cat([raw, raw[:1000].repeat_interleave(near.shape[1], 0)])
    out, log_slope = ours(z, raw, inverse=True)
    assert out.isfinite().all() and log_slope.isfinite().all()
    assert (out[z.abs() < BOUND].abs() <= BOUND + 1e-5).all()


@pytest.mark.parametrize("ours", [spline, in_kernel])
@pytest.mark.parametrize("inverse", [False, True])
def test_points_beyond_the_bound_pass_unchanged(ours, inverse):
    z = torch.tensor([[7.0], [-8.0]])
    out, log_slope = ours(z, torch.randn(2, 1, 29), inverse)
    assert torch.equal(out, z)
    torch.testing.assert_close(log_slope, torch.zeros(2, 1))
