"""Long rows, read through the statistics that held-out pairs choose."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from sbitool import SNPE, Prior, Simulator, infer, load, posterior_nn
from sbitool.summaries import entrywise_density, surprise
from sbitool.summaries.proxy import Proxy
from sbitool.summaries.summary import SUMMARIES

pytestmark = pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")
DESIGN = np.random.default_rng(0).normal(size=(600, 3)) + 0.5


@pytest.fixture(autouse=True)
def short_entrywise_training(monkeypatch):
    monkeypatch.setattr(entrywise_density, "STAGES", (60_000, 60_000, 120_000))


@pytest.fixture
def cheap(monkeypatch):
    """Only the candidates that need no network."""
    for kind in [kind for kind, summary in SUMMARIES.items() if summary.dear]:
        monkeypatch.delitem(SUMMARIES, kind)


def trained(prior, simulator, count, **options):
    prior, rng = Prior(prior), np.random.default_rng(0)
    theta = prior.sample((count,), seed=0)
    trainer = SNPE(prior).append_simulations(theta, simulator(theta.double().numpy(), rng))
    trainer.train(seed=0, **{"max_num_epochs": 10, **options})
    return trainer.build_posterior()


def kinds(posterior):
    return set(posterior.choices.query("stage == 'summary' and used").candidate)


def assert_near(posterior, x, mean, sd, widest=1.4):
    draws = posterior.sample((3000,), x=x, seed=0).numpy()
    assert (abs(draws.mean(0) - mean) < sd).all()
    assert (0.75 * sd < draws.std(0)).all() and (draws.std(0) < widest * sd).all()


def regression(theta, rng):
    return rng.normal(theta @ DESIGN.T)


def autoregression(theta, rng):
    return np.stack([lfilter([1], [1, -phi], rng.normal(size=80)) for (phi,) in theta])


def test_a_long_regression_is_found_from_a_prior_far_too_wide(capsys):
    y = regression(np.array([[1.0, -2.0, 0.5]]), np.random.default_rng(1))[0]
    simulator, prior = Simulator(regression, arrays="numpy"), ["normal(0, 400)"] * 3
    posterior = infer(simulator, prior, observed=y, budget=600, seed=0)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN)
    assert_near(posterior, None, covariance @ DESIGN.T @ y, covariance.diagonal() ** 0.5)
    assert capsys.readouterr().err.count("summaries (trend") == 1


def test_gaps_in_the_observation_cost_only_their_entries(cheap):
    y = regression(np.array([[1.0, -2.0, 0.5]]), np.random.default_rng(1))[0]
    y[::2] = np.nan
    simulator, spec = Simulator(regression, arrays="numpy"), posterior_nn(allow_missing=True)
    posterior = infer(
        simulator, ["normal(0, 2)"] * 3, observed=y, budget=600, seed=0, estimator=spec
    )
    covariance = np.linalg.inv(DESIGN[1::2].T @ DESIGN[1::2])
    assert_near(
        posterior, None, covariance @ DESIGN[1::2].T @ y[1::2], covariance.diagonal() ** 0.5
    )


def test_stored_draws_of_two_channels_are_read_without_their_order(cheap):
    def draws(theta, rng):
        shared, own = rng.normal(size=(2, len(theta), 200))
        return np.stack([shared, theta * shared + np.sqrt(1 - theta**2) * own], 2)

    posterior = trained(["uniform(-0.6, 0.6)"], draws, 700)
    x = draws(np.zeros((1, 1)), np.random.default_rng(1))[0]
    assert kinds(posterior) == {"values"}
    assert_near(posterior, x, np.corrcoef(x.T)[0, 1], 200**-0.5)


def test_a_series_is_read_by_its_order_and_the_reading_is_saved(tmp_path):
    posterior = trained(["uniform(-0.9, 0.9)"], autoregression, 600)
    x = autoregression([[0.3]], np.random.default_rng(1))[0]
    assert kinds(posterior) and not {"values", "trend"} & kinds(posterior)
    assert_near(posterior, x, x[1:] @ x[:-1] / (x[:-1] @ x[:-1]), (x[:-1] @ x[:-1]) ** -0.5)
    posterior.save(tmp_path / "p.safetensors")
    again = load(tmp_path / "p.safetensors").sample((5,), x=x, seed=0)
    assert torch.equal(again, posterior.sample((5,), x=x, seed=0))
    rows = torch.tensor(x, requires_grad=True)
    posterior.log_prob(torch.tensor([[0.5]]), rows).sum().backward()
    assert rows.grad.isfinite().all() and rows.grad.any()


def test_series_that_explode_or_are_constant_cost_only_their_rows():
    def wild(theta, rng):
        x = autoregression(theta, rng).clip(-1e30, 1e30)
        x[::25] = 7.0
        return x

    posterior = trained(["normal(0, 2)"], wild, 1000)
    x = autoregression([[0.3]], np.random.default_rng(1))[0]
    assert_near(posterior, x, x[1:] @ x[:-1] / (x[:-1] @ x[:-1]), (x[:-1] @ x[:-1]) ** -0.5, 2)


def test_statistics_of_noise_are_dropped_and_do_not_narrow_the_posterior(cheap):
    posterior = trained(["normal(0, 1)"] * 2, lambda t, rng: rng.normal(size=(len(t), 700)), 400)
    assert not kinds(posterior)
    assert_near(posterior, np.random.default_rng(1).normal(size=700), 0, 1, 1.25)


def test_a_checkpoint_of_a_long_row_resumes_to_the_same_result(tmp_path, cheap):
    def interrupt(epoch, _):
        if epoch == 2:
            raise KeyboardInterrupt

    job, file = (["normal(0, 1)"] * 3, regression, 200), tmp_path / "checkpoint.safetensors"
    with pytest.raises(KeyboardInterrupt):
        trained(*job, checkpoint=file, callbacks=[interrupt])
    resumed, whole = trained(*job, checkpoint=file), trained(*job)
    assert "trend" in kinds(resumed) and resumed.history == whole.history


def test_a_checkpoint_that_read_the_entries_goes_on_that_way(tmp_path, monkeypatch):
    job, file = (["normal(0, 1)"] * 3, regression, 200), tmp_path / "checkpoint.safetensors"
    with monkeypatch.context() as release:
        for kind in list(SUMMARIES):
            release.delitem(SUMMARIES, kind)
        trained(*job, checkpoint=file, max_num_epochs=2)
    resumed = trained(*job, checkpoint=file, max_num_epochs=3)
    assert not kinds(resumed) and resumed.history[-1]["epochs_trained"] == 3


def test_around_an_observation_a_statistic_that_only_outlying_rows_need_is_left_out():
    torch.manual_seed(0)
    target, stray = torch.randn(2, 20_000, 1)
    stray = stray * (target.abs() > 2.5)
    features = torch.cat([target + 0.1 * (torch.randn_like(target) + 1.5 * stray), stray], 1)
    target, everywhere = target.double(), torch.ones(len(target)).double()
    assert Proxy(features, target, everywhere).fit().columns.unique().tolist() == [0, 1]
    near = Proxy(features, target, surprise.nearness(target), torch.tensor([0.1, 0.0]))
    assert near.fit().columns.unique().tolist() == [0]


def test_a_wild_row_leaves_the_proxys_scores_finite():
    features = torch.randn(400, 3).double()
    target = features[:, :1] + (0.5 * features[:, 1:2]).exp() * torch.randn(400, 1)
    features[0, 1] = -1e5
    assert Proxy(features, target, torch.ones(400).double()).fit().scores.isfinite().all()
