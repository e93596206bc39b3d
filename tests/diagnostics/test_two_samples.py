import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist

from sbitool import SbiWarning
from sbitool.diagnostics import c2st, kernels, lc2st, log_kernel, mmd
from tests.diagnostics.gaussian import SD, SHRINK, Gaussian, Posterior, pairs


@pytest.mark.parametrize(
    ("n", "m", "d"), [(1, 30, 5), (30, 1, 5), (1, 1, 1), (23, 17, 1), (9, 31, 70)]
)
def test_log_kernel_matches_its_formula_across_blocks(n, m, d, monkeypatch):
    monkeypatch.setattr(kernels, "_BLOCK", 64)
    a, b = torch.randn(n, d), torch.randn(m, d)
    laplace, gaussian = -cdist(a, b, "cityblock") / 5, -cdist(a, b, "sqeuclidean") / 50
    assert log_kernel(a, b, bandwidth=5).numpy() == pytest.approx(laplace, rel=1e-5)
    assert log_kernel(a, b, "gaussian", 5).numpy() == pytest.approx(gaussian, rel=1e-5)
    assert torch.equal(log_kernel(a, b, bandwidth=5), log_kernel(a, b, bandwidth=5.0))


def test_log_kernel_is_finite_where_the_kernel_is_zero(device):
    values = log_kernel(np.zeros(1000), torch.ones(50, 1000, device=device), bandwidth=5)
    assert values.device == device and values.shape == (1, 50)
    assert values.cpu().numpy() == pytest.approx(-200)


def test_log_kernel_keeps_its_digits_in_any_units_and_dtype():
    assert log_kernel(
        torch.tensor([1e-25]), torch.tensor([3e-25]), "gaussian", 1e-25
    ) == pytest.approx(-2)
    assert log_kernel([2459000.5], [2459000.501], bandwidth=1e-3) == pytest.approx(-1, rel=1e-5)
    assert log_kernel(np.uint8([[3]]), np.uint8([[250]]), bandwidth=2) == -123.5
    assert log_kernel(torch.zeros(0, 3), torch.zeros(4, 3)).shape == (0, 4)


@pytest.mark.parametrize("bandwidth", [0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize("function", [log_kernel, mmd])
def test_a_bandwidth_must_be_positive(function, bandwidth):
    with pytest.raises(ValueError, match="bandwidth"):
        function(torch.rand(3, 2), torch.rand(3, 2), bandwidth=bandwidth)


def test_mismatched_features_and_unknown_kernels_are_named():
    with pytest.raises(ValueError, match=r"\(3, 2\) and b has \(3, 4\)"):
        log_kernel(torch.rand(3, 2), torch.rand(3, 4))
    with pytest.raises(ValueError, match="Did you mean 'laplace'"):
        log_kernel(torch.rand(3, 2), torch.rand(3, 2), kernel="laplacian")


def test_mmd_of_two_normals_has_its_closed_form():
    a, b = torch.randn(2, 3000)
    exact = 2 / math.sqrt(3) * (1 - math.exp(-1 / 6))
    assert mmd(a, b + 1, bandwidth=1) == pytest.approx(exact, abs=0.025)
    assert abs(mmd(a, b)) < 0.002


def test_mmd_ignores_units_and_warns_of_dropped_rows():
    a, b = torch.randn(100, 2), torch.randn(100, 2) + 1
    assert mmd(1e-21 * a, 1e-21 * b) == pytest.approx(float(mmd(a, b)), rel=1e-3)
    a[0, 0] = torch.nan
    with pytest.warns(SbiWarning, match="1 of 100"):
        assert mmd(a, b) > 0.1


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_c2st_reaches_the_bayes_accuracy(shift):
    a, b = torch.randn(1500, 2), torch.randn(4000, 2) + torch.tensor([shift, 0])
    assert c2st(a, b, seed=0) == pytest.approx(stats.norm.cdf(shift / 2), abs=0.03)


def test_c2st_tells_two_constants_apart():
    assert c2st(torch.full((200, 2), 3.0), torch.full((200, 2), 4.0)) > 0.99


def test_lc2st_rejects_only_where_the_posterior_is_wrong():
    def sample(shape, x):
        return SHRINK * x + SD * (torch.randn(*shape, *x.shape) + 1.5 * (x[:, :1] > 0))

    result = lc2st(Posterior(sample), *pairs(1000, 2), observed=[[1, 0], [-1, 0]], seed=0)
    assert result.p_value[0] < 0.03 and result.statistic[0] > 5 * result.statistic[1]
    exact = lc2st(Gaussian(), *pairs(500, 2), observed=[1, 0], num_permutations=19, seed=0)
    assert exact.p_value > 0.06


def test_two_sample_tests_run_on_the_device(device):
    a, b = torch.randn(12, 2, device=device), np.random.default_rng(0).normal(9, 1, (12, 2))
    posterior = Gaussian()
    posterior.device = device
    local = lc2st(posterior, *pairs(12, 2), observed=[0, 0], num_permutations=1)
    accuracy, discrepancy = c2st(a, b), mmd(a, b)
    assert {accuracy.device, discrepancy.device, local.p_value.device} == {device}
    assert accuracy > 0.9 and discrepancy > 0.1
