import math

import pytest
import scipy.stats
import torch
from torch.distributions import Distribution

from sbitool._random import seeded
from sbitool.samplers import McmcSettings, convergence, find_starts, run_mcmc

METHODS = pytest.mark.parametrize("method", ["slice", "nuts", "hmc"])
CPU = torch.device("cpu")


def standard(u):
    return -u.square().sum(-1) / 2


@METHODS
def test_a_narrow_tilted_gaussian(method):
    whiten = torch.linalg.qr(torch.randn(4, 4))[0] * torch.tensor([1.0, 10, 100, 1000])
    draws = run_mcmc(
        lambda u: standard((u - 1) @ whiten),
        torch.randn(50, 4),
        5000,
        method=method,
        warmup_steps=200 if method == "slice" else 30,
    )
    z = (draws.flatten(0, 1) - 1) @ whiten
    assert z.mean(0).abs().max() < 0.08
    assert (z.T.cov() - torch.eye(4)).abs().max() < 0.12
    found = convergence(draws)
    assert found["r_hat"].max() < 1.05 and found["ess"].min() > 1000


@pytest.mark.parametrize("warmup_steps", [0, 100])
def test_slice_is_exact_however_poor_its_mixture(warmup_steps):
    draws = run_mcmc(
        lambda u: (2 * u.log() - 3 * u).sum(-1),  # NaN below zero
        torch.randn(200, 1),
        20_000,
        warmup_steps=warmup_steps,
        thin=4,
    )
    exact = scipy.stats.gamma(3, scale=1 / 3)
    assert scipy.stats.kstest(draws[5:].flatten(), exact.cdf).statistic < 0.012


def modes(centres, masses, widths):
    def log_density(u):
        z = (u[..., None, :] - centres) / widths[:, None]
        return (masses.log() - centres.shape[1] * widths.log() + standard(z)).logsumexp(-1)

    return log_density


def shares(draws, centres):
    nearest = torch.cdist(draws.flatten(0, -2), centres).argmin(1)
    return (nearest.bincount(minlength=len(centres)) / len(nearest)).tolist()


def test_slice_corrects_the_weights_of_modes():
    centres = torch.tensor([[-2.0, 0], [2, 0]])
    target = modes(centres, torch.tensor([0.2, 0.8]), torch.tensor([0.01, 0.05]))
    draws = run_mcmc(target, centres.repeat(50, 1), 5000)
    assert shares(draws, centres) == pytest.approx([0.2, 0.8], abs=0.03)


def test_tempering_finds_every_narrow_mode():
    centres = torch.tensor([[1.0, 1, 0], [-1, 1, 0], [1, -1, 0], [-1, -1, 0]])
    masses = [0.1, 0.2, 0.3, 0.4]
    target = modes(centres, torch.tensor(masses), torch.tensor([0.01, 0.012, 0.008, 0.01]))
    starts = find_starts(target, (100, 3), CPU)
    assert shares(starts, centres) == pytest.approx(masses, abs=0.1)
    assert shares(run_mcmc(target, starts, 5000), centres) == pytest.approx(masses, abs=0.03)


@METHODS
def test_each_target_of_a_batch_gets_its_own_draws(method):
    means, sds = torch.tensor([[-1.0, 0], [0, 2], [3, 1]]), torch.tensor([[0.1], [1], [0.01]])

    def target(u):
        return standard((u - means) / sds)

    starts = find_starts(target, (20, 3, 2), CPU, particles=100)
    draws = run_mcmc(target, starts, 2000, method=method, warmup_steps=30)
    assert draws.shape == (100, 20, 3, 2)
    z = ((draws - means) / sds).flatten(0, 1)
    assert z.mean(0).abs().max() < 0.15 and (z.std(0) - 1).abs().max() < 0.1


@pytest.mark.parametrize("method", ["slice", "hmc"])
def test_on_a_device_without_gradients_enabled(method, device):
    mean = torch.tensor([1.0], device=device)
    with torch.no_grad():
        starts = find_starts(lambda u: standard(u - mean), (20, 1), device, particles=50)
        draws = run_mcmc(lambda u: standard(u - mean), starts, 10, method=method, warmup_steps=10)
    assert (draws.device, draws.dtype) == (device, torch.float32)
    assert draws.mean().item() == pytest.approx(1, abs=0.2)


def test_pyro_leaves_validation_and_runs_in_inference_mode(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", False)
    with torch.inference_mode():
        draws = run_mcmc(standard, torch.zeros(8, 2), 10, method="nuts_pyro", warmup_steps=0)
    assert draws.std() > 0.5
    assert Distribution._validate_args is False


@pytest.mark.parametrize("method", ["slice", "hmc"])
def test_a_seed_decides_the_draws(method):
    def draw(seed):
        with seeded(seed):
            return run_mcmc(standard, torch.zeros(20, 2), 10, method=method, warmup_steps=5)

    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))


def test_one_chain_in_many_dimensions():
    draws = run_mcmc(lambda u: standard(10 * u), torch.zeros(1, 12), 1000)
    assert draws.shape == (1000, 1, 12)
    assert (10 * draws.std(0) - 1).abs().max() < 0.15


def test_hopeless_targets_end():
    with pytest.raises(ValueError, match="every chain"):
        run_mcmc(lambda u: u.sum(-1) * math.nan, torch.zeros(4, 2), 10)
    with pytest.raises(ValueError, match="needs gradients"):
        run_mcmc(lambda u: standard(u).detach(), torch.zeros(4, 2), 10, method="nuts")
    start = torch.ones(20, 2)
    point = run_mcmc(lambda u: (u == 1).all(-1).log(), start, 10, warmup_steps=8, thin=1)
    assert (point == 1).all()
    assert run_mcmc(lambda u: 0 * u.sum(-1), start, 10, thin=1).isfinite().all()


def test_settings():
    assert McmcSettings.from_user("slice_np_vectorized", None) == McmcSettings()
    given = McmcSettings.from_user("hmc_pyro", {"num_chains": 2, "warmup_steps": 0, "thin": 3})
    assert given == McmcSettings("hmc", 2, 0, 3)
    for method, parameters, words in [
        ("nut", None, "Did you mean 'nuts'"),
        ("slice", {"chains": 2}, "num_chains"),
        ("slice", {"thin": 0}, "at least 1"),
    ]:
        with pytest.raises(ValueError, match=words):
            McmcSettings.from_user(method, parameters)
    with pytest.raises(TypeError, match="dict"):
        McmcSettings.from_user("slice", 4)
