"""Posteriors that are calibrated, and yet far from the exact one."""

import math

import pytest
import torch

from benchmarks.problem import Folder
from benchmarks.problems.further import cooling
from benchmarks.solve import inferred
from sbitool import SNPE, check, posterior_nn, simulate
from sbitool.diagnostics import limits
from sbitool.diagnostics.adapter import adapt
from sbitool.diagnostics.checks import concluded
from sbitool.diagnostics.evidence import Evidence
from sbitool.diagnostics.pairs import prepare_pairs
from sbitool.summaries.summary import SUMMARIES


@pytest.mark.parametrize(("count", "verdict"), [(300, "warn"), (4000, "pass")])
def test_a_posterior_that_its_simulations_limit_gets_no_pass(count, verdict, monkeypatch):
    def simulated(count):
        theta = torch.randn(count, 6)
        return theta, theta @ design + torch.randn(count, 30)

    monkeypatch.delitem(SUMMARIES, "entrywise")
    design, net = torch.randn(6, 30), posterior_nn(embedding_net="none")
    inference = SNPE(["normal(0, 1)"] * 6, net, show_progress_bars=False)
    inference.append_simulations(*simulated(count)).train(stop_after_epochs=1, seed=0)
    posterior, (theta, x) = inference.build_posterior(), simulated(500)
    finding = check(posterior, theta, x, seed=0)["information"]
    assert finding.verdict == verdict and ("simulations limit it" in str(finding)) == (count < 500)
    precision = torch.eye(6) + design @ design.T
    exact = torch.distributions.MultivariateNormal(
        x @ design.T @ precision.inverse(), None, precision
    )
    lost = (exact.log_prob(theta) - posterior.log_prob_batched(theta[None], x)[0]).mean()
    assert finding.numbers["optimism"] == pytest.approx(2 * float(lost), rel=0.4, abs=0.25)
    monkeypatch.setattr(limits, "_OPTIMISM", math.inf)  # the learning curve tells it alone too
    finding = check(posterior, theta, x, seed=0)["information"]
    assert finding.verdict == verdict and ("a quarter" in str(finding)) == (count < 500)


def test_a_flow_that_its_own_likelihood_beats_gets_no_pass(tmp_path):
    problem = cooling(Folder(None, tmp_path)).having(estimator=posterior_nn())
    posterior = inferred(problem, problem.cases[0], 1500, seed=0)
    judged, context = adapt(posterior), problem.context[:500]
    pairs = simulate(problem.simulator(), problem.prior, 500, context=context, seed=1)
    evidence = Evidence(judged, prepare_pairs(judged, *pairs, context), show=False)
    finding = concluded("information", limits.UnusedLikelihood()(evidence))
    assert finding.verdict == "warn" and "reuse=" in finding.advice
    # It is a fair warning: the flow is much wider than the exact posterior.
    cases = problem.cases[:8]
    draws = [posterior.sample((500,), x=c.observed, context=c.context, seed=0) for c in cases]
    each = zip(draws, cases, strict=True)
    widths = [problem.measure(some.double().numpy(), case.exact())["most"] for some, case in each]
    assert sorted(widths)[4] > 1.25
