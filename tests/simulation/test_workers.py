import os
import random
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import scipy.stats
import torch

from sbitool import SbiWarning, Simulator, simulate
from tests.simulation import models
from tests.simulation.models import failing, is_running, same, wait_for

MODULE_RNG = np.random.default_rng(0)


class Holder:
    def __init__(self):
        self.sources = {"noise": torch.Generator(), "shift": random.Random(0)}

    def __call__(self, theta):
        noise = torch.randn(theta.shape, generator=self.sources["noise"])
        return noise + self.sources["shift"].random()


def closing_over(draw):
    return lambda theta: draw(size=theta.shape)


NOISY = {
    "global generators": models.global_noise,
    "rng": models.own_noise,
    "closure": closing_over(np.random.default_rng(0).normal),
    "imported from numpy": closing_over(np.random.normal),
    "frozen scipy": closing_over(scipy.stats.norm(0, 1).rvs),
    "module level": lambda theta: MODULE_RNG.normal(size=theta.shape),
    "attribute": Holder(),
}


@pytest.mark.parametrize("name", NOISY)
def test_any_noise_is_the_same_on_any_workers_and_never_repeats(box, name):
    simulator = Simulator(NOISY[name], batch_size=10)
    runs = [simulate(simulator, box, 200, seed=7, num_workers=count) for count in (1, 2, 2)]
    assert same(runs[0], runs[1]) and same(runs[0], runs[2])
    assert len(runs[1][1].unique(dim=0)) == 200


def test_workers_are_fresh_processes_in_the_callers_surroundings(box, tmp_path, monkeypatch):
    def where(theta):
        time.sleep(0.02)
        return [os.getpid(), int(os.environ["SHIFT"]), len(os.listdir())]  # noqa: PTH208

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHIFT", "4")
    x = simulate(Simulator(where, batched=False), box, 40, num_workers=2)[1]
    pids = x[:, 0].unique().tolist()
    assert len(pids) == 2 and not any(map(is_running, pids))
    assert (x[:, 1:] == torch.tensor([4, 0])).all()


def test_workers_take_tensors_of_a_device_they_lack(box, device):
    theta, x = simulate(lambda theta: 2 * theta, box, 20, num_workers=2, device=device)
    assert x.device == device and torch.equal(x, 2 * theta)


def test_what_cannot_be_pickled_is_named(box):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="lock.*one worker"):
        simulate(lambda theta: lock and theta, box, 20, num_workers=2)


def test_what_cannot_be_unpickled_is_named(box):
    class Homesick:
        def __call__(self, theta):
            return theta

        def __reduce__(self):
            return int, ("elsewhere",)

    with pytest.raises(ValueError, match="could not load.*elsewhere.*one worker"):
        simulate(Homesick(), box, 20, num_workers=2)


@pytest.mark.parametrize(
    ("how", "cause", "workers", "timeout"),
    [
        ("raise", "raised RuntimeError", 2, None),
        ("exit", "exited with status 3", 2, None),
        ("segfault", "crashed with SIGSEGV", 2, None),
        ("hang", "timed out", 1, 1),
    ],
)
def test_a_bad_row_in_a_batch_costs_only_itself(box, how, cause, workers, timeout):
    first = simulate(models.own_noise, box, 40, seed=0)[0][:, 0]
    limit = first.sort().values[-2].item()
    with pytest.warns(SbiWarning):
        expected = simulate(failing("raise", limit), box, 40, seed=0)
    before = set(psutil.Process().children(recursive=True))
    with pytest.warns(SbiWarning, match=f"1 of 40 .* 1 {cause}"):
        simulator = Simulator(failing(how, limit), timeout=timeout)
        pairs = simulate(simulator, box, 40, seed=0, num_workers=workers)
    assert same(pairs, expected) and torch.equal(pairs[1].isnan().any(dim=1), first > limit)
    assert how == "raise" or set(psutil.Process().children(recursive=True)) <= before


def test_a_retry_mends_a_hang_and_its_children_are_killed(box, tmp_path):
    def hangs_once(theta):
        if not (tmp_path / "pid").exists():
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            (tmp_path / "pid").write_text(str(child.pid))
            child.wait()
        return models.global_noise(theta)

    pairs = simulate(Simulator(hangs_once, batched=False, timeout=1, retries=1), box, 5, seed=0)
    assert same(pairs, simulate(Simulator(models.global_noise, batched=False), box, 5, seed=0))
    wait_for(lambda: not is_running(int((tmp_path / "pid").read_text())), 5)


SCRIPT = """
import os, pathlib, time
from sbitool import Simulator, simulate

def stuck(theta):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(600)

simulate(Simulator(stuck, batched=False), {"a": "uniform(0, 1)"}, 10, num_workers=2)
"""


def test_workers_of_an_unguarded_script_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script = subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path)
    try:
        wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        family = [child.pid for child in psutil.Process(script.pid).children(recursive=True)]
    finally:
        script.kill()
        script.wait()
    assert len(family) == 3
    wait_for(lambda: not any(map(is_running, family)), 10)
