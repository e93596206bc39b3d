"""Nothing is left behind on the CPU. These run on the stand-in device, and on any real GPU."""

import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.distributions import MultivariateNormal, Uniform

import sbitool
from sbitool import SNPE, BoxUniform, _tensors, infer, mcmc_transform, posterior_nn, simulate
from sbitool.nets.embeddings import SequenceEmbedding
from sbitool.summaries.statistics import Statistics
from sbitool.training import cuda_graph, steps
from sbitool.training.optimizer import WEIGHTS, Optimizer
from tests import second_device, toy
from tests.conftest import DEVICES

SMALL = posterior_nn(num_transforms=1, hidden_features=8)
FEW_CHAINS = {"num_chains": 50, "warmup_steps": 5, "thin": 1}
pytestmark = pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


def test_the_main_job_with_no_prior(device, tmp_path, capsys):
    theta, x = on(device, *toy.pairs(3000))
    net = posterior_nn(model="nsf", hidden_features=100, num_transforms=6, num_bins=10)
    inference = SNPE(density_estimator=net, device=device).append_simulations(theta, x)
    estimator = inference.train(
        show_train_summary=True,
        num_atoms=10,
        validation_fraction=0.15,
        training_batch_size=1500,
        learning_rate=0.001,
        stop_after_epochs=30,
        max_num_epochs=3 if device.type == second_device.NAME else None,
    )
    posterior = inference.build_posterior(estimator).set_default_x(torch.tensor([0.5, -0.5]))
    draws = posterior.sample((1000,))
    assert draws.std(0).tolist() == pytest.approx([0.1, 0.1], rel=0.25)
    transform = mcmc_transform(posterior.prior)
    results = [draws, posterior.log_prob(draws), posterior.prior.sample((3,)), transform(draws)]
    results += [posterior.prior.mean, posterior.default_x, *toy.tensors_of(posterior)]
    assert all(t.device == device and t.dtype != torch.float64 for t in results)
    posterior.save(tmp_path / "posterior.safetensors")
    loaded = sbitool.load(tmp_path / "posterior.safetensors", device=device)
    assert torch.equal(loaded.log_prob(draws), posterior.log_prob(draws))
    inference.build_posterior(estimator)
    printed = capsys.readouterr()
    assert "Best validation loss" in printed.out and printed.err.count("No prior") == 1


@pytest.mark.parametrize("joined", [False, True], ids=["no prior", "two uniforms"])
def test_map_and_mcmc(device, joined):
    prior = [Uniform(torch.zeros(1), torch.ones(1))] * 2 if joined else None
    theta, x = on(device, *toy.pairs(500, low=0, high=1))
    inference = toy.trained(prior, theta, x, 1, density_estimator=SMALL, device=device)
    posterior = inference.build_posterior().set_default_x([0.5, 0.5])
    best = posterior.map()
    assert best.device == device and posterior.log_prob(best).isfinite().all()
    assert best.tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    chained = inference.build_posterior(sample_with="mcmc", mcmc_parameters=FEW_CHAINS)
    draws = chained.sample((500,), x=x[0] * 0 + 0.5)
    assert draws.device == device and draws.mean(0).tolist() == pytest.approx([0.5] * 2, abs=0.05)


@pytest.mark.parametrize("model", ["nsf", "maf", "mdn"])
def test_no_step_waits_for_the_host(device, model):
    if device.type != second_device.NAME:
        pytest.skip("only the stand-in counts its synchronisations")
    spec, tallies = posterior_nn(model, num_transforms=1, hidden_features=8), []
    for size in (90, 10):
        inference = SNPE(toy.box(), spec, device).append_simulations(*on(device, *toy.pairs(100)))
        second_device.counts.clear()
        toy.briefly(inference, 1, training_batch_size=size)
        tallies.append((second_device.counts["syncs"], second_device.counts["copies"]))
    assert tallies[0] == tallies[1]


@pytest.fixture
def graphs(monkeypatch):
    """The graphed steps of a training on the CPU, where a replay is the step itself, and faster."""

    def seconds(work, device):
        return least_seconds(work, device) * 0

    def graphed(*arguments):
        made.append(cuda_graph.GraphedStep(*arguments))
        return made[-1]

    made, least_seconds = [], cuda_graph.least_seconds
    monkeypatch.setattr(cuda_graph, "least_seconds", seconds)
    monkeypatch.setattr(
        cuda_graph.GraphedStep, "_capture", lambda self, at: partial(self.step, *at)
    )
    monkeypatch.setattr(steps, "maybe_graphed", graphed)
    return made


def train_on_images(prior):
    theta = torch.rand(200, 2)
    x = theta.repeat_interleave(8, 1)[:, None] + torch.randn(200, 16, 16)
    inference = SNPE(prior, posterior_nn(embedding_net="cnn"), show_progress_bars=False)
    toy.briefly(inference.append_simulations(theta, x), 1, training_batch_size=20)


@pytest.mark.parametrize("prior", [None, ["normal(0.5, 0.3)"] * 2, ["uniform(0, 1)"] * 2])
@pytest.mark.parametrize("rounding", [0, 1e-7])
def test_a_right_graph_is_accepted_with_any_prior_and_any_rounding(
    prior, rounding, graphs, monkeypatch
):
    def rounded(self, rates):
        self.gradient += rounding * torch.randn(len(self.gradient), generator=generator)
        update(self, rates)

    update, generator = Optimizer.update, torch.Generator().manual_seed(0)
    monkeypatch.setattr(Optimizer, "update", rounded)
    train_on_images(prior)
    assert graphs and all(step._graphs and not step.failed for step in graphs)


@pytest.mark.parametrize("fault", ["one layer stands still", "the model gets no weights"])
def test_a_graph_that_trains_otherwise_is_rejected(fault, graphs, monkeypatch):
    def capture(self, inputs):
        optimizer = self.optimizer
        layer = next(i for i, weights in enumerate(optimizer.parameters) if weights.ndim == 4)
        stuck = [optimizer.parameters[layer], optimizer.rows[WEIGHTS][layer]]
        stuck = stuck if fault == "one layer stands still" else optimizer.parameters

        def replay():
            before = [weights.detach().clone() for weights in stuck]
            self.step(*inputs)
            for weights, old in zip(stuck, before, strict=True):
                weights.detach().copy_(old)

        return replay

    monkeypatch.setattr(cuda_graph.GraphedStep, "_capture", capture)
    with pytest.warns(sbitool.SbiWarning, match="gives other results"):
        train_on_images(None)


@pytest.mark.parametrize("device", DEVICES[-1:], indirect=True)
def test_the_optimiser_keeps_more_weights_than_mps_can_pad(device):
    model = torch.nn.Linear(257, 257).to(device)
    kept = Optimizer(model, 1.0).rows[WEIGHTS][0]
    assert torch.equal(kept.cpu(), model.weight.cpu())


@pytest.mark.parametrize("device", DEVICES[-1:], indirect=True)
def test_a_series_longer_than_mps_can_pad_is_read_as_on_the_cpu(device):
    x = torch.randn(2, 2**16 + 3)
    statistics, embedding = Statistics(x.shape[1:]), SequenceEmbedding(x.shape[1:], False)
    with torch.no_grad():
        here = statistics(x), embedding(x)
        there = statistics(x.to(device)).cpu(), embedding.to(device)(x.to(device)).cpu()
    torch.testing.assert_close(there, here, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("truncated", [False, True])
def test_a_second_round_with_a_prior_on_the_cpu(device, truncated):
    proposal = prior = toy.box(3)
    inference = SNPE(prior, SMALL, device)
    for _ in range(2):
        theta, x = simulate(toy.simulator, proposal, 300)
        toy.briefly(inference.append_simulations(theta, x, proposal=proposal), 1)
        posterior = inference.build_posterior().set_default_x(torch.zeros(3))
        proposal = posterior.truncated_prior(0.01) if truncated else posterior
    assert theta.device == device and prior.device.type == "cpu"
    assert posterior.sample((200,)).mean(0).tolist() == pytest.approx([0, 0, 0], abs=0.1)


def test_infer_in_rounds(device):
    options = {"estimator": SMALL, "training": {"max_num_epochs": 1}, "device": device}
    posterior = infer(toy.simulator, toy.box(), budget=400, observed=[0.5, 0.5], **options)
    assert all(t.device == device for t in [*toy.tensors_of(posterior), *posterior.simulations])
    assert posterior.sample((500,)).mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_prior_follows_its_bounds(device):
    prior = BoxUniform(*on(device, torch.full((3,), -2.0), torch.full((3,), 2.0)))
    assert prior.device == SNPE(prior, device=device).prior.device == device


def test_a_posterior_moves_with_its_observation_and_map(device):
    prior = MultivariateNormal(torch.zeros(2), torch.eye(2))
    theta = prior.sample((200,))
    posterior = toy.trained(prior, theta, toy.simulator(theta), 1).build_posterior()
    best = posterior.set_default_x([0.25, 0.5]).map()
    for target in (device, torch.device("cpu")):
        assert posterior.to(target) is posterior
        assert {t.device for t in toy.tensors_of(posterior)} == {target} == {posterior.device}
        assert posterior.default_x.tolist() == [[0.25, 0.5]]
        assert torch.equal(posterior.map().cpu(), best)
        assert copy.deepcopy(posterior).sample((2,)).device == target


def test_julian_dates_keep_their_spread_in_x(device):
    theta, x = toy.pairs(500)
    dates = 2459000.5 + 0.01 * x.double().numpy()
    inference = toy.trained(None, theta, dates, 1, density_estimator=SMALL, device=device)
    draws = inference.build_posterior().set_default_x([2459000.505, 2459000.5]).sample((1000,))
    assert draws.mean(0).tolist() == pytest.approx([0.5, 0], abs=0.05)


@pytest.mark.parametrize("device", DEVICES[-1:], indirect=True)  # the stand-in once is enough
def test_a_file_from_a_device_opens_where_there_is_none(device, tmp_path):
    inference = toy.trained(None, *toy.pairs(200), 1, density_estimator=SMALL, device=device)
    inference.build_posterior().save(tmp_path / "p.safetensors")
    code = (
        "import sbitool; p = sbitool.load('p.safetensors'); draws = p.sample((100,), x=[0, 0]);"
        "assert str(p.device) == 'cpu' and draws.shape == (100, 2) and draws.abs().max() < 1"
    )
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta"])
def test_a_device_that_does_not_exist_is_refused(name):
    with pytest.raises(ValueError, match=name):
        SNPE(device=name)


def test_the_normal_quantile_is_precise_on_any_device(device):
    p = torch.cat([torch.logspace(-30, -1, 300), torch.linspace(0.001, 0.999, 999)])
    there, exact = p.to(device).requires_grad_(), p.double().requires_grad_()
    found, expected = _tensors.ndtri(there), torch.special.ndtri(exact)
    torch.testing.assert_close(found.cpu().double(), expected, atol=1e-6, rtol=1e-6)
    slopes = [torch.autograd.grad(u.sum(), at)[0] for u, at in ((found, there), (expected, exact))]
    torch.testing.assert_close(slopes[0].cpu().double(), slopes[1], atol=0, rtol=1e-4)


def test_the_stand_in_refuses_what_mps_lacks():
    lacking = second_device.missing_on_mps()
    assert "_pdist_forward" in lacking and not {"add.Tensor", "erfc", "mm", "sort"} & lacking
    rows = torch.ones(3, 2, device=second_device.install(float64=False))
    with pytest.raises(NotImplementedError, match="MPS"):
        torch.pdist(rows)
    assert torch.pdist(rows.to(second_device.install())).tolist() == [0, 0, 0]


def test_a_device_that_runs_no_kernel_is_refused_by_name_and_passed_over_by_auto(monkeypatch):
    def broken(op, args, kwargs):
        if op.overloadpacket is torch.ops.aten.add:
            raise RuntimeError("no kernel image is available for execution on the device")
        return run(op, args, kwargs)

    second_device.install()
    run = second_device._run
    monkeypatch.setattr(_tensors, "gpus", lambda: [second_device.NAME])
    assert _tensors.resolve_device("auto").type == second_device.NAME
    monkeypatch.setattr(second_device, "_run", broken)
    with pytest.raises(ValueError, match="cannot run a kernel .*no kernel image"):
        SNPE(device=second_device.NAME)
    with pytest.warns(sbitool.SbiWarning, match="passes over a GPU"):
        assert _tensors.resolve_device("auto").type == "cpu"
