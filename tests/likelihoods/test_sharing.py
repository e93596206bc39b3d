"""A posterior for every observation, pooled with the likelihood that it reads."""

import numpy as np
import pytest
import torch

import sbitool
from benchmarks.problem import Folder
from benchmarks.problems.further import cooling
from benchmarks.solve import inferred
from sbitool.sequential.pooling import winners_of

pytestmark = pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return cooling(Folder(None, tmp_path_factory.mktemp("exact")))


@pytest.fixture(scope="module")
def posterior(problem):
    return inferred(problem, problem.cases[0], 2500, seed=0)


def test_the_pool_is_nearer_to_the_exact_posterior_than_its_flow(problem, posterior):
    def widest(one):
        cases = problem.cases[:10]
        draws = [one.sample((500,), x=c.observed, context=c.context, seed=0) for c in cases]
        each = zip(draws, cases, strict=True)
        return np.median([problem.measure(d.double().numpy(), c.exact())["most"] for d, c in each])

    assert winners_of(posterior) == ["entrywise likelihood"]
    assert (
        widest(posterior) - 1 < (widest(posterior.changed(product=posterior.estimator)) - 1) / 1.5
    )


def test_it_is_saved_moved_and_serves_a_survey(problem, posterior, tmp_path, device):
    context = problem.context[:40]
    theta, x = sbitool.simulate(problem.simulator(), problem.prior, 40, context=context, seed=1)
    posterior.save(tmp_path / "p.safetensors")
    loaded = sbitool.load(tmp_path / "p.safetensors")
    ours, theirs = (one.sample(5, x[0], context=context[0], seed=0) for one in (posterior, loaded))
    assert ours.equal(theirs)
    draws = loaded.to(device).sample_batched((200,), x, context=context, seed=0)
    assert draws.device == device
    sds, means = torch.std_mean(draws.cpu(), 0)
    assert float(((means - theta) / sds).std()) == pytest.approx(1, abs=0.25)
