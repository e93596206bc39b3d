import os
import signal
import threading
import time
from contextlib import contextmanager

import dask
import pytest
import torch
from distributed import Client, LocalCluster, get_worker

from sbitool import CommandSimulator, SbiWarning, Simulator, Store, simulate
from tests.simulation import models
from tests.simulation.models import failing, same


@contextmanager
def connected(**options):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    quiet = {"scheduler_kwargs": {"dashboard": False}}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(**loopback, **quiet, silence_logs=50, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def processes():
    with connected(n_workers=2, threads_per_worker=1) as client:
        yield client


@pytest.fixture(scope="module")
def threads():
    with connected(n_workers=1, threads_per_worker=3, processes=False) as client:
        yield client


@pytest.mark.parametrize("engine", ["processes", "threads"])
@pytest.mark.parametrize("function", [models.global_noise, models.own_noise, models.mixed_noise])
@pytest.mark.parametrize("batched", [True, False])
def test_the_pairs_are_those_of_one_worker(box, request, engine, function, batched):
    simulator, client = Simulator(function, batched=batched), request.getfixturevalue(engine)
    pairs = simulate(simulator, box, 120, seed=7, client=client)
    assert same(pairs, simulate(simulator, box, 120, seed=7))


def test_threads_run_side_by_side_when_the_function_takes_rng(box, threads):
    def span(theta, rng):
        start = time.monotonic()
        time.sleep(0.05)
        return [start, time.monotonic(), threading.get_ident() % 2**40, get_worker().state.nthreads]

    x = simulate(Simulator(span, batched=False), box, 20, client=threads)[1]
    x = x[x[:, 0].argsort()]
    assert (x[1:, 0] < x[:-1, 1]).any() and (x[:, 3] == 3).all()


@pytest.mark.parametrize("engine", ["processes", "threads"])
def test_parts_and_context_cross_the_cluster(box, request, engine):
    options = {"context": {"sd": torch.rand(40), "band": torch.ones(40, 1)}, "seed": 0}
    pairs = simulate(models.survey, box, 40, client=request.getfixturevalue(engine), **options)
    assert same(pairs, simulate(models.survey, box, 40, **options))


def test_a_command_runs_on_the_cluster(threads):
    arguments = CommandSimulator("echo {a} {seed}"), {"a": "uniform(0, 1)"}, 20
    assert same(simulate(*arguments, seed=0, client=threads), simulate(*arguments, seed=0))


def test_errors_come_back(box, threads):
    with pytest.raises(ValueError, match="all failed.*diverged"):
        simulate(failing("raise", -1), box, 1000, client=threads)
    with pytest.raises(ValueError, match="batched=False"):
        simulate(lambda theta: theta.sum().reshape(1), box, 1000, client=threads)
    with pytest.raises(ValueError, match="only one"):
        simulate(models.own_noise, box, 10, client=threads, num_workers=2)
    with pytest.raises(TypeError, match="Client"):
        simulate(models.own_noise, box, 10, client=threads.cluster)


def test_a_run_that_stops_early_leaves_the_callers_generators_alone(box, threads):
    def slow_failure(theta):
        time.sleep(0.01)
        raise RuntimeError("the solver diverged")

    with pytest.raises(ValueError, match="all failed"):
        simulate(slow_failure, box, 1000, client=threads)
    torch.manual_seed(1)
    expected = torch.get_rng_state()
    for _ in range(100):
        time.sleep(0.002)
        assert torch.equal(torch.get_rng_state(), expected)


def test_killing_a_worker_in_mid_run_changes_nothing(box, processes, tmp_path):
    expected = simulate(Simulator(models.own_noise, batched=False), box, 100, seed=0)
    fatal = expected[0][50]

    def unlucky(theta, rng):
        if (theta == fatal).all() and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return models.own_noise(theta, rng)

    simulator = Simulator(unlucky, batched=False)
    pairs = simulate(simulator, box, 100, seed=0, client=processes, store=tmp_path / "store")
    assert (tmp_path / "killed").exists() and same(pairs, expected)


@pytest.mark.parametrize(("how", "timeout"), [("hang", 1), ("segfault", None)])
def test_a_crash_or_a_hang_costs_only_its_row(box, processes, how, timeout):
    limit = simulate(models.own_noise, box, 40, seed=0)[0][:, 0].sort().values[-2].item()
    with pytest.warns(SbiWarning, match="1 of 40"):
        expected = simulate(failing("raise", limit), box, 40, seed=0)
    with pytest.warns(SbiWarning, match="1 of 40"):
        simulator = Simulator(failing(how, limit), timeout=timeout)
        assert same(simulate(simulator, box, 40, seed=0, client=processes), expected)


def test_an_outage_on_the_cluster_leaves_its_rows_open(box, threads, tmp_path):
    def model(theta, context, rng):
        if context >= 200:
            raise OSError("no licence")
        return theta

    options = {"context": torch.arange(2000), "client": threads, "store": tmp_path}
    with pytest.raises(ValueError, match="outage"):
        simulate(Simulator(model, batched=False), box, 2000, **options)
    assert set(Store(tmp_path).status.nonzero()[0]) <= set(range(200))
    assert len(Store(tmp_path)) > 100


def test_an_adaptive_cluster_grows_with_the_work_that_is_left():
    program = CommandSimulator(["sh", "-c", "sleep 0.05; echo $0", "{a}"])
    with connected(n_workers=0, threads_per_worker=1, processes=False) as client:
        # Ten seconds of work are to this cluster what 50 are to one with the defaults.
        adaptive = client.cluster.adapt(
            minimum=0, maximum=8, interval="100ms", target_duration="1s"
        )
        simulate(program, {"a": "uniform(0, 1)"}, 200, client=client)
        sizes = [step["n"] for _, step in adaptive.log if step["status"] == "up"]
    assert max(sizes) >= 5
