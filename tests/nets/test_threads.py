"""The kernel on several threads."""

import copy
import itertools
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sbitool._threads import one_thread, wanted_threads
from sbitool.nets.flow import SplineFlow
from sbitool.nets.fused import threads
from sbitool.nets.losses import DensityTerms, density_loss
from sbitool.training import FitSettings, FitState, TensorRows, fit


def problem(members):
    flow = SplineFlow(3, 4, 32, 2, 8, members)
    flow.weights.data += 0.04 * torch.randn_like(flow.weights)
    return flow, torch.randn(30, 4), torch.randn(30, 11, 3)


def everything(flow, context, z):
    """Draws, densities and all gradients, as bytes."""
    inputs = flow.weights, context.clone().requires_grad_(), z.clone().requires_grad_()
    out = flow.log_prob(inputs[2], inputs[1])
    results = [out, *torch.autograd.grad(out.sum(), inputs)]
    with torch.no_grad():
        results.append(flow.run(context[:2], z.view(1, 2, -1, 3), program=1))
    return [result.detach().numpy().tobytes() for result in results]


@pytest.mark.parametrize("members", [1, 3, 4])
@pytest.mark.parametrize("pool", ["torch's", "our own"])
def test_results_do_not_depend_on_the_number_of_threads(members, pool, monkeypatch):
    arguments = problem(members)
    expected = everything(*arguments)
    if pool == "our own":
        monkeypatch.setattr(threads, "_openmp", lambda process: None)
    for count in (2, 3, 9):
        monkeypatch.setattr(threads, "available", lambda count=count: count)
        assert everything(*arguments) == expected


@pytest.mark.parametrize("members", [1, 4])
@pytest.mark.parametrize("counts", [[2], [3], [1, 1, 2, 9, 9]], ids=str)
def test_training_does_not_either_even_if_that_number_keeps_changing(members, counts, monkeypatch):
    flow, context, z = problem(members)
    rows = TensorRows(z.reshape(-1, 1, 3), context.repeat_interleave(11, 0), torch.randn(330, 1))

    loss = density_loss(lambda *terms: DensityTerms(*terms))

    def trained():
        own, settings = copy.deepcopy(flow), FitSettings(150, max_num_epochs=3)
        state = fit(own, loss, rows, rows, settings, state=FitState(seed=0))
        return state.optimizer.tolist(), state.training_loss, state.validation_loss

    expected = trained()
    monkeypatch.setattr(threads, "available", itertools.cycle(counts).__next__)
    assert trained() == expected


def test_callers_on_several_threads_get_their_own_results(monkeypatch):
    flow, context, z = problem(2)
    calls = [(flow, context + shift, z) for shift in range(6)]
    expected = [everything(*call) for call in calls]
    monkeypatch.setattr(threads, "available", lambda: 2)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda call: everything(*call), calls)) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_does_not_wait_for_its_parent_s_threads(monkeypatch):
    flow, context, z = problem(1)
    monkeypatch.setattr(threads, "available", lambda: 2)

    def densities():
        with torch.no_grad():
            return flow.log_prob(z, context).tolist()

    expected, forking = densities(), multiprocessing.get_context("fork")
    child = forking.Process(target=lambda: os._exit(densities() != expected), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("setting, granted, expected", [(128, 2, 2), (3, 128, 3), (1, 128, 1)])
def test_torch_s_setting_and_the_cores_granted_are_respected(
    setting, granted, expected, monkeypatch
):
    monkeypatch.setattr(threads, "_balance", threads._Balance())
    monkeypatch.setattr(torch, "get_num_threads", lambda: setting)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(granted)), raising=False)
    assert threads.available() == expected


def test_the_kernel_keeps_its_threads_while_torch_has_one():
    torch.set_num_threads(2)
    try:
        with one_thread(), one_thread():
            assert (torch.get_num_threads(), wanted_threads()) == (1, 2)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert wanted_threads() == 1


def test_sharing_rests_while_it_loses_time(monkeypatch):
    monkeypatch.setattr(threads, "_balance", threads._Balance())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    # The second thread gets no core, so the caller does every task and then waits for it.
    monkeypatch.setattr(threads, "_openmp", lambda _: (lambda *_: None, lambda: time.sleep(0.15)))
    flow, context, z = problem(1)
    assert threads.available() == 2
    flow.log_prob(z, context)
    assert threads.available() == 1
    monkeypatch.setattr(threads, "perf_counter", lambda: time.perf_counter() + 10)
    assert threads.available() == 2
