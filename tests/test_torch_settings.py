"""The user's own torch settings change nothing."""

import copy
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch

import sbitool
from sbitool._torch_settings import own_settings, user_settings
from tests import second_device, toy


@contextmanager
def changed(change, value, default):
    change(value)
    try:
        yield
    finally:
        change(default)


def attribute(owner, name):
    return partial(setattr, owner, name)


MATMUL = torch.backends.cuda.matmul
SETTINGS = {
    "float64": partial(changed, torch.set_default_dtype, torch.float64, torch.float32),
    "default device": partial(changed, torch.set_default_device, "meta", None),
    "with device": partial(torch.device, "meta"),
    "inference": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
    "medium": partial(changed, torch.set_float32_matmul_precision, "medium", "highest"),
    "allow_tf32": partial(changed, attribute(MATMUL, "allow_tf32"), True, False),
    "fp32_precision": partial(changed, attribute(MATMUL, "fp32_precision"), "tf32", "ieee"),
}


def seen():
    product = torch.ones(2, 2) @ torch.ones(2, 2)
    rounded = [
        kind.fp32_precision in ("tf32", "bf16") for kind in (MATMUL, torch.backends.mkldnn.matmul)
    ]
    return product.dtype, product.device, product.is_inference(), rounded


@pytest.mark.parametrize("name", SETTINGS)
def test_our_code_sees_the_defaults_and_the_user_s_code_the_user_s(name):
    @own_settings
    def job():
        assert seen() == plain and not MATMUL.allow_tf32
        with user_settings():
            assert seen() == theirs and own_settings(seen)() == plain
        assert seen() == plain
        raise KeyError

    plain = seen()
    with SETTINGS[name]():
        theirs = seen()
        with pytest.raises(KeyError):
            job()
        assert seen() == theirs != plain
    assert seen() == plain


def test_the_default_dtype_returns_only_after_the_last_thread():
    entered, left, found = threading.Event(), threading.Event(), []

    @own_settings
    def slow():
        entered.set()
        left.wait(60)
        found.append(torch.get_default_dtype())

    other = threading.Thread(target=slow)
    with ExitStack() as stack:
        stack.enter_context(SETTINGS["float64"]())
        own_settings(lambda: other.start() or entered.wait(60))()
        left.set()
        other.join()
        assert found == [torch.float32] and torch.get_default_dtype() == torch.float64


def whole_job(folder, net):
    """Results of the public calls, from a script that makes no tensor of its own."""

    def simulator(theta, rng):
        return theta + 0.1 * rng.normal(size=theta.shape)

    def log_likelihood(theta, x):
        seen_by_user.append(seen())
        return -50 * (theta - x).square().sum(-1)

    seen_by_user, observed = [], [0.2, 0.1]
    prior = sbitool.Prior({"a": "uniform(-1, 1)", "b": "normal(0, 1)"})
    spec = sbitool.posterior_nn(num_transforms=1, hidden_features=8)
    options = {"estimator": spec, "training": {"max_num_epochs": 2}, "seed": 0}
    wrapped = sbitool.Simulator(simulator, arrays="numpy")
    posterior = sbitool.infer(wrapped, prior, budget=200, observed=observed, rounds=2, **options)
    posterior.save(folder / "posterior.safetensors")
    draws = sbitool.load(folder / "posterior.safetensors").sample((50,), seed=0)
    results = [draws, posterior.log_prob(draws), prior.sample((5,), seed=0), prior.log_prob(draws)]
    results += [sbitool.mcmc_transform(prior)(draws), sbitool.diagnostics.mmd(draws, results[2])]
    trainer = sbitool.SNPE(prior, sbitool.posterior_nn("mdn", embedding_net=net))
    estimator = trainer.append_simulations(*posterior.simulations).train(max_num_epochs=1, seed=0)
    chains = {"num_chains": 10, "warmup_steps": 2, "thin": 1}
    chained = trainer.build_posterior(sample_with="mcmc", mcmc_method="hmc", mcmc_parameters=chains)
    results += [estimator.log_prob(draws, observed), chained.sample((10,), x=observed, seed=0)]
    trainer.build_posterior(log_likelihood=log_likelihood).sample((5,), x=observed)
    assert seen_by_user and all(found == seen() for found in seen_by_user)
    return [(result.dtype, result.device, result.tolist()) for result in results]


@pytest.fixture(scope="module")
def plain_job(tmp_path_factory):
    net = torch.nn.Linear(2, 3)
    return net, whole_job(tmp_path_factory.mktemp("plain"), net)


@pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")
@pytest.mark.parametrize("name", ["float64", "default device", "inference", "autocast", "medium"])
def test_the_whole_job_gives_the_same_result(name, plain_job, tmp_path):
    net, expected = plain_job
    net = copy.deepcopy(net).double() if name == "float64" else net
    with SETTINGS[name]():
        assert whole_job(tmp_path, net) == expected


@pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")
def test_tf32_does_not_move_a_narrow_posterior(monkeypatch):
    def in_tf32(op, args, kwargs):
        if MATMUL.allow_tf32 and op.name().endswith("mm"):
            args = [
                (arg.cpu().view(torch.int32) & -8192).view(torch.float32).to(device) for arg in args
            ]
        return run(op, args, kwargs)

    device = second_device.install()
    run, theta = second_device._run, 2 * torch.rand(500, 2) - 1
    x = theta + 5e-4 * torch.randn(500, 2)
    posterior = toy.trained(None, theta, x, 1).build_posterior().to(device)
    draws = posterior.set_default_x([0.7, -0.6]).sample((100,))
    expected = posterior.log_prob(draws)
    monkeypatch.setattr(second_device, "_run", in_tf32)
    with SETTINGS["allow_tf32"]():
        assert (posterior.log_prob(draws) - expected).abs().max() < 0.01
        assert not torch.equal(draws @ draws.T, own_settings(lambda: draws @ draws.T)())


def test_pyro_loads_beside_a_torch_without_torchscript_and_leaves_it_so():
    code = (
        "import torch; from sbitool._pyro import import_pyro; vars(torch.jit).pop('script', None);"
        "assert import_pyro().infer.NUTS and not hasattr(torch.jit, 'script')"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
