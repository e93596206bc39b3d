"""What "auto" chooses, and what happens when a device is full. The GPU is the stand-in."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import sbitool
from sbitool import SNPE, _tensors, posterior_nn
from sbitool.training.optimizer import Optimizer
from sbitool.training.placement import work_per_row
from tests import second_device, toy

SMALL = posterior_nn(num_transforms=1, hidden_features=8)
pytestmark = pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")


@pytest.fixture
def steps(monkeypatch):
    """The device of each training step, on a machine where "auto" finds the stand-in."""
    second_device.install()
    found, step = [], Optimizer.update

    def noted(self, rates):
        found.append(self.gradient.device.type)
        step(self, rates)

    monkeypatch.setattr(_tensors, "gpus", lambda: [second_device.NAME])
    monkeypatch.setattr(Optimizer, "update", noted)
    return found


def test_a_small_network_trains_on_the_cpu_and_comes_back_on_the_gpu(steps, capsys):
    options = {"budget": 200, "observed": [0.5, 0.5], "rounds": 2, "seed": 0}
    posterior = sbitool.infer(toy.simulator, toy.box(), training={"max_num_epochs": 1}, **options)
    assert set(steps) == {"cpu"} and capsys.readouterr().err.count("training on the CPU") == 1
    tensors = [*toy.tensors_of(posterior), posterior.sample((3,))]
    assert {tensor.device.type for tensor in tensors} == {second_device.NAME}


def test_so_do_the_atomic_loss_and_a_comparison(steps):
    trainer = toy.trained(toy.box(), *toy.pairs(100), 1, density_estimator=SMALL, device="auto")
    proposal = trainer.build_posterior().set_default_x([0.0, 0.0])
    trainer.append_simulations(*sbitool.simulate(toy.simulator, proposal, 50), proposal=proposal)
    assert trainer.train(max_num_epochs=1).device.type == second_device.NAME
    models = {"a": (toy.simulator, toy.box()), "b": (lambda t: 5 + toy.simulator(t), toy.box())}
    comparison = sbitool.compare_models(models, budget=60)
    assert comparison.probabilities([0.0, 0.0]).device.type == second_device.NAME
    assert set(steps) == {"cpu"}


def test_images_train_on_the_gpu(steps, capsys):
    trainer = SNPE(toy.box(), device="auto")
    trainer.append_simulations(toy.pairs(72)[0], torch.randn(72, 64, 64))
    trainer.train(max_num_epochs=1, training_batch_size=64)
    assert steps and set(steps) == {second_device.NAME}
    assert "training on second:0" in capsys.readouterr().err


def test_a_named_device_is_always_used(steps, capsys):
    toy.trained(toy.box(), *toy.pairs(50), 1, density_estimator=SMALL, device=second_device.NAME)
    assert set(steps) == {second_device.NAME} and "auto" not in capsys.readouterr().err


@pytest.mark.parametrize("layer, weights", [(nn.Linear, 600), (nn.GRU, 4500), (nn.LSTM, 6000)])
def test_the_work_of_the_user_s_layers_is_counted(layer, weights):
    net = layer(20, 30)
    found = work_per_row(net, lambda: (net(torch.randn(50, 4, 20)), torch.zeros(4))[1])
    assert found == pytest.approx(50 * weights, rel=0.05)


def test_the_readme_s_example_runs_on_mps(steps, monkeypatch, tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    infer = sbitool.infer
    brief = {"budget": 200, "training": {"max_num_epochs": 1}}
    monkeypatch.setitem(vars(sbitool), "infer", lambda *args, **more: infer(*args, **more | brief))
    monkeypatch.setitem(second_device._state, "float64", False)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert names["posterior"].device.type == second_device.NAME


def full_beyond(monkeypatch, rows, operations):
    """Let these operations fail on the stand-in, where they would make a tensor of more rows."""

    def limited(op, args, kwargs):
        result = run(op, args, kwargs)
        made = isinstance(result, second_device.DeviceTensor) and result.ndim > 1
        if made and len(result) > rows and op.overloadpacket.__name__ in operations:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return result

    run = second_device._run
    monkeypatch.setattr(second_device, "_run", limited)


@pytest.mark.parametrize("most", [900, 1500], ids=["one append", "all together"])
def test_pairs_that_do_not_fit_stay_on_the_host(most, steps, monkeypatch, capsys):
    full_beyond(monkeypatch, most, ("_to_copy", "empty_strided", "cat"))
    trainer = SNPE(toy.box(), SMALL, second_device.NAME)
    for _ in range(2):
        trainer.append_simulations(toy.pairs(1000)[0], torch.randn(1000, 10))
    trainer.train(max_num_epochs=1, training_batch_size=100)
    assert steps == [second_device.NAME] * 18
    assert capsys.readouterr().err.count("stay on the host") == 1


def test_a_step_that_does_not_fit_names_the_cure_and_loses_nothing(monkeypatch, tmp_path):
    def fill(epoch, summary):
        full_beyond(monkeypatch, 0, ("baddbmm",))

    options = {"budget": 100, "estimator": SMALL, "seed": 0, "device": second_device.NAME}
    training = {"max_num_epochs": 3, "checkpoint": tmp_path / "checkpoint.safetensors"}
    with pytest.raises(torch.OutOfMemoryError, match="(?s)training_batch_size.*2.00 GiB") as caught:
        sbitool.infer(
            toy.simulator, toy.box(), training=training | {"callbacks": [fill]}, **options
        )
    assert len(caught.value.simulations[0]) == 100
    monkeypatch.undo()
    epochs = []
    training["callbacks"] = [lambda epoch, summary: epochs.append(epoch)]
    sbitool.infer(toy.simulator, toy.box(), training=training, **options)
    assert epochs == [2, 3]
