"""``check`` on this package's own posteriors."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import sbitool
from sbitool import SNPE, Prior, SbiWarning, check, infer, load, posterior_nn, posteriors, simulate
from sbitool._rule import Choice
from sbitool.diagnostics import coverage, lc2st, sbc, tarp
from sbitool.diagnostics.adapter import adapt
from sbitool.diagnostics.checks import concluded
from sbitool.diagnostics.doubts import Weights
from sbitool.diagnostics.evidence import Evidence
from sbitool.diagnostics.pairs import prepare_pairs
from sbitool.posteriors.product import parts_of
from sbitool.posteriors.proposals import Capped
from sbitool.summaries.summary import SUMMARIES
from tests.diagnostics.gaussian import Posterior, pairs


@pytest.fixture(autouse=True)
def without_what_no_test_here_reads(monkeypatch):
    monkeypatch.delitem(SUMMARIES, "entrywise")
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # tests/report paints them


@pytest.fixture(scope="module")
def training():
    torch.manual_seed(1)  # the tests themselves start from 0, and need other pairs
    return pairs(2000, 2)


@pytest.fixture(scope="module")
def trainer(training):
    prior = Prior({"rate": "normal(0, 1)", "gain": "normal(0, 1)"})
    inference = SNPE(prior, show_progress_bars=False).append_simulations(*training)
    inference.train(seed=0)
    return inference


def test_a_good_network_passes_on_fresh_pairs(trainer, recwarn):
    theta, x = pairs(500, 2)
    table = pd.DataFrame({"gain": theta[:, 1], "rate": theta[:, 0]})
    report = check(trainer.build_posterior(), table, x.numpy(), observed=[0.5, 0.5])
    assert report.verdict == "pass" and report.names == ["rate", "gain"]
    assert not report.notes and not recwarn


def test_without_pairs_it_uses_the_validation_pairs_and_the_default_observation(trainer, tmp_path):
    posterior = trainer.build_posterior().set_default_x([50.0, 0.0])
    report = check(posterior)
    assert report["calibration"].verdict == "pass" and report["observation"].verdict == "fail"
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "early stopping saw" in page and "<dt>simulations</dt><dd>2000" in page
    posterior.save(tmp_path / "posterior.safetensors")
    with pytest.raises(ValueError, match="no validation pairs"):
        check(load(tmp_path / "posterior.safetensors"))


def test_rows_that_trained_the_posterior_get_a_warning_and_no_pass(trainer, training):
    with pytest.warns(SbiWarning, match="trained the posterior"):
        report = check(trainer.build_posterior(), *(part[:300].double() for part in training))
    assert report["calibration"].verdict == "warn"


def test_a_local_check_with_a_posterior_as_the_proposal(trainer):
    proposal = trainer.build_posterior().set_default_x([1.0, 1.0])
    theta = proposal.sample((300,))
    x = theta + 0.5 * torch.randn_like(theta)
    assert check(trainer.build_posterior(), theta, x).verdict == "fail"
    assert check(trainer.build_posterior(), theta, x, proposal=proposal).verdict == "pass"


def test_an_mcmc_posterior_is_checked_and_keeps_its_settings(trainer):
    posterior = trainer.build_posterior(sample_with="mcmc", mcmc_method="nuts")
    report = check(posterior, *pairs(30, 2))
    assert report["information"].verdict == "pass" and posterior.mcmc.method == "nuts"


def test_on_a_device_the_numbers_are_the_cpus(trainer, device):
    theta, x = pairs(100, 2)
    here = check(trainer.build_posterior(), theta, x, seed=0)
    there = check(trainer.build_posterior().to(device), theta.double(), x.to(device), seed=0)
    assert there.ranks.device == device
    assert (there.ranks.cpu() - here.ranks).abs().mean() < 0.05


@pytest.mark.filterwarnings("ignore:.*epoch")
@pytest.mark.parametrize("kind", ["set", "gaps"])
def test_data_of_unequal_length_or_with_gaps(kind, tmp_path):
    def simulate(theta):
        x = theta[:, None] + 0.5 * torch.randn(len(theta), 6, 1)
        if kind == "set":
            return [row[: 3 + index % 4] for index, row in enumerate(x)]
        return x[..., 0].where(torch.rand(len(x), 6) > torch.linspace(0, 0.5, 6), torch.nan)

    net = posterior_nn(embedding_net="set") if kind == "set" else posterior_nn(allow_missing=True)
    theta, fresh = torch.randn(600, 1), torch.randn(100, 1)
    inference = SNPE(["normal(0, 1)"], net, show_progress_bars=False)
    inference.append_simulations(theta, simulate(theta)).train(max_num_epochs=15, seed=0)
    posterior, observed = inference.build_posterior(), simulate(torch.zeros(2, 1))
    assert check(posterior, observed=observed[0])["observation"].verdict == "pass"
    report = check(posterior, fresh, simulate(fresh), observed=[observed[0], 100 + observed[1]])
    assert report["information"].verdict == "pass" and not report.notes
    assert report["observation"].numbers["far_rows"] == [1]
    report.save(tmp_path / "report.html")


def toy(theta):
    return theta + 0.1 * torch.randn_like(theta)


def test_a_small_budget_is_cross_validated_on_every_pair():
    posterior = infer(toy, ["uniform(-2, 2)"] * 2, budget=300, estimator=posterior_nn(), seed=0)
    report = check(posterior, observed=[0.5, -1.0], seed=0)
    assert len(report.ranks) == 300 and "cross-validated" in report.notes[0]
    assert report.verdict == "pass" and report["calibration"].numbers["could_miss"]["shift"] < 0.3
    assert report["information"].verdict == "pass"
    assert abs(report["information"].numbers["optimism"]) < 0.25


@pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")
def test_one_round_from_the_prior_gets_the_plain_tolerance():
    prior, fresh = ["uniform(-2, 2)"] * 2, simulate(toy, ["uniform(-2, 2)"] * 2, 4000, seed=1)
    once = infer(toy, prior, observed=[0.5, -1], budget=200, rounds=1, estimator=posterior_nn())
    assert not adapt(once).is_local
    missed = check(once, *fresh, seed=0)["calibration"].numbers["could_miss"]
    assert missed["shift"] == pytest.approx(0.2 * 2 / 3 + 1.28 / 4000**0.5, abs=1e-3)


def test_no_diagnostic_is_refused_or_warns_of_pairs_that_are_out_of_range(
    trainer, monkeypatch, tmp_path, recwarn
):
    def narrow(self, *arguments, **options):
        found = given(self, *arguments, **options)
        if any(rows.abs().max() > 1 for rows in found.observed.x.values()):
            self._decline(sbitool.OutOfRange("It is too far. Train nearer."))
        return found

    given, posterior = posteriors.Posterior.given, trainer.build_posterior()
    proposal = posterior.changed().set_default_x([1.1, 0.0])
    theta, x = pairs(100, 2)
    near = proposal.sample((100,))
    monkeypatch.setattr(posteriors.Posterior, "given", narrow)
    for diagnostic in sbc, coverage, tarp:
        diagnostic(posterior, theta, x, num_posterior_samples=20)
    sbc(posterior, near, near, num_posterior_samples=20, proposal=proposal)
    lc2st(posterior, theta, x, observed=[1.5, 0], num_permutations=3)
    report = check(posterior, theta, x, observed=[1.5, 0])
    report.save(tmp_path / "report.html")
    assert str(report["observation"]) == "warn: It is too far. Train nearer."
    assert report.posterior is posterior and not recwarn
    with pytest.raises(sbitool.OutOfRange):
        posterior.sample((1,), x=[1.5, 0])


def test_training_that_was_cut_short_gets_no_pass(training):
    inference = SNPE(["normal(0, 1)"] * 2, show_progress_bars=False).append_simulations(*training)
    with pytest.warns(SbiWarning, match="cut short"):
        inference.train(max_num_epochs=1, seed=0)
    finding = check(inference.build_posterior(), *pairs(500, 2))["calibration"]
    assert finding.verdict == "warn" and finding.summary.startswith("Training was cut short")


def test_after_rounds_the_verdict_takes_in_what_is_known_at_the_observation(tmp_path):
    posterior = infer(
        toy, ["uniform(-3, 3)"] * 2, observed=[0.5, -1], budget=1000, rounds=2, seed=0
    )
    report = check(posterior, simulator=toy, budget=300, seed=1)
    assert report.verdict == "pass" and report.notes[-1].startswith("From 500 to 1,000")
    posterior.save(tmp_path / "posterior.safetensors")
    report = check(load(tmp_path / "posterior.safetensors"), simulator=toy, budget=100, seed=0)
    assert report.verdict == "pass" and "holds only near it" in report.notes[-1]
    posterior.record.doubts = {"settling": "It has not settled. Raise the budget."}
    finding = check(posterior, seed=0)["calibration"]
    assert finding.verdict == "warn" and finding.advice == "Raise the budget."
    # A normal in two dimensions, to the power k, leaves (2 k - 1) / k^2 of its draws: 3%.
    # The flow's peak is only roughly normal.
    (capped,) = parts_of(posterior.product, Capped)
    thin = adapt(posterior.changed(product=Capped([capped.flow, capped.correction], [60, 1], 0.0)))
    evidence = Evidence(thin, prepare_pairs(thin, None, None), posterior.observed)
    doubt = concluded("calibration", Weights()(evidence))
    assert doubt.verdict == "warn" and 0.01 < doubt.numbers["effective_share"] < 0.05
    # To a power p below 1, its weights have a Pareto tail of shape 1 - p.
    wide = adapt(posterior.changed(product=Capped([capped.flow, capped.correction], [0.3, 0], 0.0)))
    evidence = Evidence(wide, prepare_pairs(wide, None, None), posterior.observed)
    doubt = concluded("calibration", Weights()(evidence))
    assert "heavy tail" in doubt.summary and 0.5 < doubt.numbers["k_hat"] < 0.9


def test_an_unsettled_run_that_is_far_from_its_data_fails(trainer):
    posterior, (theta, x) = trainer.build_posterior(), pairs(100, 2)
    posterior.record.recipe, verdicts = None, []
    for doubts in {}, {"settling": "It has not settled. Raise the budget."}:
        posterior.record.doubts = doubts
        verdicts += [
            check(posterior, theta, x, observed=[v, 0.0], seed=0).verdict for v in (0, 4.2)
        ]
    assert verdicts == ["pass", "warn", "warn", "fail"]
    # What the wide first round could make does not vouch for where the last one went.
    rows = posterior.record.pairs
    posterior.record.simulations = rows[rows.x[""][:, 0].argsort()]
    posterior.record.rounds = [{"simulations": n, "sd": torch.ones(2)} for n in (1700, 2000)]
    finding = check(posterior, observed=[0.0, 0.0], seed=0)["observation"]
    assert finding.verdict == "fail" and finding.numbers["num_simulations"] == 300


def test_an_unsettled_run_whose_data_are_only_odd_in_a_statistic_does_not_fail(trainer):
    posterior, (theta, x) = trainer.build_posterior(), pairs(200, 2)
    posterior.record.doubts = {"settling": "It has not settled. Raise the budget."}
    gap = {"gap": lambda x: -(x[:, 0] - 0.3).abs().clamp(max=1)}
    report = check(posterior, theta, x, observed=[0.3, 0.0], statistics=gap, seed=0)
    assert report.verdict == report["observation"].verdict == "warn"


def test_the_page_shows_what_was_tried_as_text(trainer, tmp_path):
    posterior = trainer.build_posterior()
    failed = Choice("summary", "<i>mine</i> {{ 7 * 7 }}", reason="ValueError: <script>")
    posterior.record.choices = [Choice("likelihood", "neural", 0.25, 1.5, True), failed]
    report = check(posterior, *pairs(5, 2), seed=0)
    replace(report, coverage=None).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert '>neural</td><td>0.250</td><td>1.500</td><td class="words">yes<' in page
    assert "&lt;i&gt;mine&lt;/i&gt; {{ 7 * 7 }}" in page and "<script" not in page


def test_parts_and_context(tmp_path):
    def simulator(theta, context):
        noise = torch.randn(len(theta), 13)
        return {
            "curve": theta[:, :1] + noise[:, 1:],
            "flux": theta[:, 1] + context[:, 0] * noise[:, 0],
        }

    prior, context = Prior(["normal(0, 1)"] * 2), 0.2 + torch.rand(2300, 1)
    theta, x = simulate(simulator, prior, 2000, context=context[300:], seed=0)
    inference = SNPE(prior, show_progress_bars=False)
    inference.append_simulations(theta, x, context=context[300:]).train(seed=0)
    posterior, observed = inference.build_posterior(), {"flux": 0.3, "curve": torch.randn(12)}
    at = {"observed": observed, "observed_context": [0.5]}
    gap = {"gap": lambda x: x["flux"][:, 0] - x["curve"].mean(1)}
    assert check(posterior, **at, simulator=simulator, statistics=gap, seed=0).verdict == "pass"
    theta, x = simulate(simulator, prior, 300, context=context[:300], seed=1)
    observed["curve"][3] = 40
    report = check(posterior, theta, x, context=context[:300], **at, seed=0)
    assert report["observation"].numbers["entries"] == ["x['curve'][3]"]
    report.save(tmp_path / "report.html")
    for diagnostic in (coverage, tarp):
        curve = diagnostic(posterior, theta, x, context=context[:300], num_posterior_samples=100)
        assert (curve.coverage - curve.levels).abs().max() < 0.1
    with pytest.raises(ValueError, match="No context was given"):
        check(posterior, theta, x, **at)
    with pytest.raises(ValueError, match="lacks the part 'flux'"):
        check(posterior, observed={"curve": observed["curve"]}, observed_context=[0.5])


def test_the_robust_mode_is_recommended_and_then_judged_without_its_outliers():
    def line(theta):
        return theta + 0.1 * torch.randn(len(theta), 8)

    options = {"budget": 1000, "seed": 0, "show_progress_bars": False}
    robust = infer(line, ["normal(0, 1)"], estimator=posterior_nn(robust=True), **options)
    observed = [0.0, 0.1, -0.1, 3.0, 0.05, 0.2, -0.05, 0.1]
    finding = check(robust, observed=observed, seed=0)["observation"]
    assert finding.verdict == "pass" and finding.numbers["outliers"] == ["x[3]"]
    assert check(robust, observed=torch.linspace(-9, 9, 8), seed=0)["observation"].verdict == "fail"
    plain = Posterior(lambda shape, x: robust.sample_batched(shape, x))
    finding = check(plain, *robust.held_out, observed=observed, seed=0)["observation"]
    assert finding.verdict == "fail" and "robust=True" in finding.advice


def test_runs_with_several_nearly_equal_rows_are_judged_as_runs():
    theta = torch.randn(200, 2)
    x = (theta @ torch.randn(2, 12) + torch.randn(200, 12)).repeat_interleave(5, 0)
    inference = SNPE(["normal(0, 1)"] * 2, show_progress_bars=False)
    inference.append_simulations(theta.repeat_interleave(5, 0), x + 0.01 * torch.randn_like(x))
    inference.train(seed=0)
    numbers = check(inference.build_posterior(), seed=0)["calibration"].numbers
    assert numbers["num_pairs"] == 200
    assert numbers["joint_coverage_90"] == pytest.approx(0.9, abs=0.07)
