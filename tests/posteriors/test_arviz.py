import sys

import arviz
import pytest
import torch

from sbitool import SNPE, Prior


@pytest.fixture(scope="module")
def trainer():
    prior = Prior({"rate": "uniform(-2, 2)", "gain": "uniform(-2, 2)"})
    theta = prior.sample((1000,), seed=0)
    x = theta + 0.1 * torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    inference = SNPE(prior, show_progress_bars=False).append_simulations(theta, x)
    inference.train(seed=0)
    return inference


def test_arviz_summarises_the_draws_by_name(trainer):
    data = trainer.build_posterior().to_arviz([0.5, -1.0])
    table = arviz.summary(data)
    assert list(table.index) == ["rate", "gain"]
    assert table["mean"].astype(float).tolist() == pytest.approx([0.5, -1.0], abs=0.05)
    assert dict(data.posterior.sizes) == {"chain": 4, "draw": 1000}
    assert data.observed_data["x"].values.tolist() == [0.5, -1.0]


def test_mcmc_keeps_its_chains(trainer):
    settings = {"num_chains": 25, "warmup_steps": 20, "thin": 1}
    posterior = trainer.build_posterior(sample_with="mcmc", mcmc_parameters=settings)
    data = posterior.set_default_x([0.5, -1.0]).to_arviz()
    assert (data.posterior["gain"].values == posterior.last_chains[:, :, 1].T.numpy()).all()
    assert data.posterior.sizes["chain"] == 25 and float(arviz.rhat(data)["gain"]) < 1.05


def test_draws_come_back_from_a_device(trainer, device):
    data = trainer.build_posterior().to(device).to_arviz(torch.zeros(2, device=device))
    assert float(data.posterior["rate"].std()) == pytest.approx(0.1, rel=0.3)


def test_without_arviz_the_error_names_the_extra(trainer, monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ImportError, match=r"sbitool\[arviz\]"):
        trainer.build_posterior().to_arviz([0, 0])
