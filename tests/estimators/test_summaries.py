"""The candidates that read x, and their race, against exact answers."""

import math

import numpy as np
import pytest
import torch
from scipy import linalg

from sbitool import SNPE, Prior, load, posterior_nn
from sbitool.data import Dataset
from sbitool.extending import Summary, register_summary
from sbitool.summaries import Focus, Pairs, SummaryError, candidates, try_summaries
from sbitool.summaries.located import Located
from sbitool.summaries.race import choose
from sbitool.summaries.summary import SLOW, SUMMARIES

pytestmark = pytest.mark.filterwarnings("ignore::sbitool.SbiWarning")
TIMES = np.linspace(-1, 1, 60)
BOX = ["uniform(-2, 2)", "uniform(0, 3)"]


@pytest.fixture(autouse=True)
def cheap(monkeypatch):
    """Only the candidates that need no network, and none that a test registers outlives it."""
    before = dict(SUMMARIES)
    for kind in [kind for kind, summary in before.items() if summary.dear]:
        del SUMMARIES[kind]
    yield
    SUMMARIES.clear()
    SUMMARIES.update(before)


def pairs_of(prior, signal, noise, count):
    theta = Prior(prior).sample((count,), seed=0).double().numpy()
    x = signal(theta)
    return theta, x + noise * np.random.default_rng(0).normal(size=x.shape)


def briefly_trained(prior, theta, x, context=None, **options):
    trainer = SNPE(prior, posterior_nn(**options), show_progress_bars=False)
    trainer.append_simulations(theta, x, context=context).train(max_num_epochs=2, seed=0)
    return trainer.build_posterior()


def used(estimator):
    return {one.candidate for one in estimator.choices if one.stage == "summary" and one.used}


def assert_as_laplace(draws, signal, truth, noise, shift=0.6, widest=1.35):
    """For data without noise, whose posterior is a normal around the truth, by Fisher's matrix."""
    steps = 1e-6 * np.eye(len(truth))
    slopes = (signal(truth + steps) - signal(truth - steps)).reshape(len(truth), -1) / 2e-6
    precision, draws = slopes @ slopes.T / noise**2, draws.double().numpy()
    error = draws.mean(0) - truth
    widths = linalg.eigvalsh(np.cov(draws.T), np.linalg.inv(precision)) ** 0.5
    assert error @ precision @ error < shift**2
    assert widths.min() > 0.8 and widths.max() < widest


def line(theta):
    return theta[:, :1] + theta[:, 1:] * TIMES


@pytest.mark.parametrize("noise", [0.001, 0.1, 0.5])
def test_a_line_under_a_box_prior_is_exact_even_if_the_observation_lacks_its_noise(noise):
    posterior = briefly_trained(BOX, *pairs_of(BOX, line, noise, 1000))
    assert used(posterior.estimator) == {"trend"}
    for truth in np.array([[-1.4, 0.6], [0.3, 2.3]]):
        draws = posterior.sample((2000,), x=line(truth[None])[0], seed=0)
        assert_as_laplace(draws, line, truth, noise)


def tone(theta):
    return theta[:, 1:2] * np.cos(math.tau * theta[:, :1] * np.arange(300) + theta[:, 2:])


def absorption(theta):
    return 5 - theta[:, 2:] * np.exp(-(((np.arange(200) - theta[:, :1]) / theta[:, 1:2]) ** 2) / 2)


def source(theta):
    down, across = (
        np.exp(-(((np.arange(side) - theta[:, k, None]) / 2) ** 2) / 2)
        for k, side in enumerate((18, 27))
    )
    return theta[:, 2, None, None] * down[:, :, None] * across[:, None]


def overtones(theta):
    angles = math.tau * theta[:, :1] * np.arange(300) + theta[:, 2:]
    return theta[:, 1:2] * sum(0.7**k * np.cos((k + 1) * angles) for k in range(3))


def chord(theta):
    return 3 * np.sin(math.tau * theta[:, :, None] * np.arange(200)).sum(1)


def doublet(theta):
    return 8 * np.exp(-((np.arange(200) - theta[:, :, None]) ** 2) / 18).sum(1)


def plane_wave(theta):
    return 2 * np.cos(math.tau * np.tensordot(theta, np.mgrid[:16, :20], 1))


def tilted(theta):
    down, across = np.mgrid[:20, :20][:, None] - theta.T[:2, :, None, None]
    return theta[:, 2, None, None] / (1 + (down**2 + down * across + across**2) / 6) ** 2


@pytest.mark.parametrize(
    ("signal", "prior", "truth", "kind"),
    [
        (
            overtones,
            ["uniform(0.02, 0.1)", "uniform(3, 6)", "uniform(-1, 1)"],
            [0.07, 4, 0.2],
            "tones",
        ),
        (chord, ["uniform(0.03, 0.15)", "uniform(0.2, 0.4)"], [0.11, 0.33], "tones"),
        (doublet, ["uniform(20, 90)", "uniform(110, 180)"], [41, 160], "peaks"),
        (plane_wave, ["uniform(0.1, 0.3)", "uniform(-0.3, 0.3)"], [0.2, -0.1], "tones"),
        (plane_wave, ["uniform(-0.3, 0.3)", "uniform(0.1, 0.3)"], [-0.1, 0.2], "tones"),
        (tilted, ["uniform(5, 14)", "uniform(5, 14)", "uniform(8, 16)"], [6.3, 11.5, 12], "peaks"),
        (
            tone,
            ["uniform(0.02, 0.4)", "uniform(3, 6)", "periodic(0, 6.2832)"],
            [0.31, 4, 2],
            "tones",
        ),
        (absorption, ["uniform(20, 180)", "uniform(3, 6)", "uniform(8, 16)"], [50, 4, 12], "peaks"),
        (source, ["uniform(4, 14)", "uniform(4, 23)", "uniform(6, 12)"], [6.3, 17.5, 9], "peaks"),
    ],
)
def test_a_thing_at_an_unknown_place_is_found(signal, prior, truth, kind):
    estimator = posterior_nn()(*pairs_of(prior, signal, 1.0, 1500), prior)
    truth = np.array(truth, dtype=float)
    x = signal(truth[None]) + np.random.default_rng(1).normal(size=signal(truth[None]).shape)
    best = truth
    for _ in range(5):  # Gauss-Newton, to the maximum of the likelihood
        slopes = signal(best + 1e-6 * np.eye(len(best))) - signal(best[None])
        slopes = slopes.reshape(len(best), -1) / 1e-6
        best = best + np.linalg.lstsq(slopes.T, (x - signal(best[None])).ravel())[0]
    assert kind in used(estimator)
    assert_as_laplace(estimator.sample((2000,), x, seed=0)[:, 0], signal, best, 1.0, 0.8, 1.5)


def test_a_tone_is_found_below_the_power_of_red_noise():
    prior, rng = ["uniform(0.15, 0.4)"], np.random.default_rng(0)
    theta = Prior(prior).sample((800,), seed=0).double().numpy()
    x = np.cos(math.tau * theta * np.arange(200)) + 0.5 * rng.normal(size=(800, 200)).cumsum(1)
    estimator = posterior_nn()(theta[:700], x[:700], prior)
    draws = estimator.sample((100,), x[700:], seed=0).numpy()
    assert "tones" in used(estimator)
    assert np.median(abs(draws - theta[700:])) < 0.1 / 200  # a tenth of the modes' spacing


def test_a_period_is_found_at_irregular_times_and_error_bars_weigh_the_readings(device):
    prior, rng = ["uniform(0.1, 0.9)", "uniform(1, 2)"], np.random.default_rng(0)
    theta = Prior(prior).sample((1700,), seed=0).double().numpy()
    days = np.sort(rng.uniform(0, 100, (1700, 60)), 1)
    days[np.arange(60) >= rng.integers(45, 61, (1700, 1))] = np.nan
    errors = rng.choice([0.1, 0.5], days.shape) + 0 * days
    angles = math.tau * theta[:, :1] * days + rng.uniform(0, math.tau, (1700, 1))
    x = theta[:, 1:] * np.cos(angles) + errors * rng.normal(size=days.shape)
    context = np.stack([2_460_000 + days, errors], -1)
    estimator = posterior_nn()(theta[:1500], x[:1500], prior, context=context[:1500])
    draws = estimator.to(device).sample((100,), x[1500:], context=context[1500:], seed=0).cpu()
    slopes = np.stack([np.cos(angles), *(theta[:, 1:] * np.sin(angles) * t for t in (1, days))], 1)
    slopes = np.nan_to_num(slopes / errors[:, None])
    sds = np.linalg.inv(slopes @ slopes.mT).diagonal(0, 1, 2)[:, [2, 0]] ** 0.5 / [math.tau, 1]
    assert "periodogram" in used(estimator)
    misses = abs(draws.median(0).values.numpy() - theta[1500:]) / sds[1500:]
    assert np.median(misses, 0) == pytest.approx(0.674, rel=0.25)


@pytest.mark.parametrize("form", [np.asarray, np.exp], ids=["normal", "log-normal"])
def test_the_spectrum_of_a_field_tells_its_slope_and_its_direction(form):
    down, across = np.meshgrid(np.fft.fftfreq(20), np.fft.fftfreq(28), indexing="ij")
    size = np.hypot(down, across).clip(min=0.03)
    bases = np.stack([-np.log(size / 0.3), np.sin(2 * np.arctan2(down, across))])
    bases[1, 10], bases[1, :, 14] = 0, 0  # these waves are their own mirror images
    prior, rng = ["uniform(1, 3)", "uniform(-1, 1)"], np.random.default_rng(0)
    theta = Prior(prior).sample((1300,), seed=0).double().numpy()
    waves = np.fft.fft2(rng.normal(size=(1300, 20, 28))) * np.exp(np.tensordot(theta, bases, 1) / 2)
    x = form(np.fft.ifft2(waves).real)
    estimator = posterior_nn()(theta[:1000], x[:1000], prior)
    exact = np.linalg.inv(np.tensordot(bases, bases, [(1, 2), (1, 2)]) / 2).diagonal() ** 0.5
    draws = estimator.sample((200,), x[1000:], seed=0).numpy()
    assert "spectra" in used(estimator) and not estimator.reader.learned
    for found in draws.std(0).mean(0), (draws.mean(0) - theta[1000:]).std(0):
        assert found == pytest.approx(exact, rel=0.2)


@pytest.mark.parametrize("shape", [(2, 40), (12, 20), (9, 10, 11, 2)])
def test_every_candidate_is_finite_and_the_same_on_any_device(shape, device):
    torch.manual_seed(0)
    theta = torch.randn(60, 2)
    x = torch.randn(60, *shape) + theta[:, 0].view(-1, *[1] * len(shape))
    x[1], x[2] = 7, 1e30 * x[2].sign()
    data = Dataset.read(theta, x, None, posterior_nn())
    found = candidates(data.layout, 2)
    assert {"trend", "values", "spectra", "tones", "peaks"} <= {one.kind for one in found}
    for summary in found:
        summary.fit(Pairs(data, theta, 60))
        if isinstance(summary, Located):
            summary.count, summary.order = torch.tensor(2), torch.tensor(0)
        assert summary(data[:3], None).isfinite().all()
        expected = summary(data[3:6], None)
        columns = summary.to(device)(data[3:6].map(lambda part: part.to(device)), None)
        assert columns.device == device
        assert torch.allclose(columns.cpu(), expected, rtol=1e-2, atol=1e-2), summary.kind


def hidden_in_a_product(count, entries=40):
    """Only the product of two distant entries tells of theta."""
    torch.manual_seed(0)
    theta, x = torch.randn(count, 1), torch.randn(count, entries)
    x[:, -1] = (theta[:, 0] + 0.1 * torch.randn(count)) / x[:, 0].sign()
    return theta, x


def product(x):
    return x[:, :1].sign() * x[:, -1:]


def assert_exact(posterior, x):
    draws = posterior.sample((2000,), x=x, seed=0)
    assert float(draws.mean()) == pytest.approx(float(product(x[None])) / 1.01, abs=0.04)
    assert float(draws.std()) == pytest.approx(0.1, rel=0.2)


def test_a_summary_from_outside_competes_and_is_saved(tmp_path):
    @register_summary
    class Product(Summary):
        kind = "product"

        def forward(self, rows, guess):
            return product(rows.x[self.part])

    @register_summary
    class Broken(Summary):
        kind = "broken"

        def forward(self, rows, guess):
            return rows.x[self.part].log()

    theta, x = hidden_in_a_product(500)
    posterior = briefly_trained(["normal(0, 1)"], theta, x)
    posterior.save(tmp_path / "p.safetensors")
    loaded = load(tmp_path / "p.safetensors")
    assert_exact(loaded, x[0])
    choices = loaded.choices.set_index("candidate")
    assert used(loaded.estimator) == {"product"} and choices.gain["product"] > 2
    assert "not finite" in loaded.estimator.choices[choices.index.get_loc("broken")].reason
    del SUMMARIES["product"]
    with pytest.raises(ValueError, match="kind 'product', which is not registered"):
        load(tmp_path / "p.safetensors")


@pytest.mark.parametrize("form", ["long", "short", "parts", "context"])
def test_the_users_function_competes_and_is_handed_back_only_if_used(form, tmp_path):
    theta, whole = hidden_in_a_product(500, 40 if form == "long" else 2)
    x, context, function = whole, None, product
    if form == "parts":
        x, function = {"a": x[:, 0], "b": x[:, 1]}, lambda x: x["a"].sign() * x["b"]
    if form == "context":
        x, context, function = x[:, 1:], x[:, :1], lambda x, context: x * context.sign()
    summaries = {
        "mine": function,
        "useless": lambda x: torch.ones(len(x["a"] if form == "parts" else x), 2),
    }
    briefly_trained(["normal(0, 1)"], theta, x, context, summaries=summaries).save(tmp_path / "p")
    with pytest.raises(ValueError, match=r"summaries=\{'mine': function\}"):
        load(tmp_path / "p")
    loaded = load(tmp_path / "p", summaries={"mine": function})
    assert used(loaded.estimator) == {"mine"} and "useless" in set(loaded.choices.candidate)
    first = {name: part[0] for name, part in x.items()} if form == "parts" else x[0]
    draws = loaded.sample((2000,), x=first, context=None if context is None else context[0], seed=0)
    assert float(draws.mean()) == pytest.approx(float(product(whole[:1])) / 1.01, abs=0.04)
    assert float(draws.std()) == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x[:, 99], "failed on .* IndexError"),
        (lambda x: x.log(), "is not finite"),
        (lambda x: x.mean(), "gave the shape"),
        (lambda x: x @ x.T, "gave .* columns, and before that"),
    ],
)
def test_a_faulty_function_is_named(function, cause):
    theta, x = hidden_in_a_product(1100, 2)
    with pytest.raises(SummaryError, match=f"'mine' {cause}"):
        try_summaries({"mine": function}, Dataset.read(theta[:9], x[:9], None, posterior_nn()))
    with pytest.raises(SummaryError, match=f"'mine' {cause}"):
        posterior_nn(summaries={"mine": function})(theta, x, ["normal(0, 1)"])


def test_a_dear_summary_goes_on_only_if_its_trial_gains_and_rounds_remember():
    calls = []

    class Dear(Summary):
        cost, dear = SLOW, True

        def fit(self, pairs):
            calls.append((self.kind, pairs.trial))

    @register_summary
    class Idle(Dear):
        kind = "idle"

        def forward(self, rows, guess):
            return guess + rows.x[self.part][:, 1:2]

    @register_summary
    class Able(Dear):
        kind = "able"

        def forward(self, rows, guess):
            return product(rows.x[self.part])

    data = Dataset.read(*hidden_in_a_product(400), None, posterior_nn())
    space = Prior(["normal(0, 1)"]).bijection()
    compression, entrants = choose(data, space, [""], {}, None)
    choices = [one.choice for one in entrants]
    assert calls == [("idle", True), ("able", True), ("able", False)]
    assert torch.allclose(compression(data), compression.recalled(data), atol=1e-4)
    lost, calls[:] = [one.candidate for one in choices if not one.used], []
    choose(data, space, [""], {}, Focus(data[:1], [], steering=True, lost=lost))
    assert calls == [("able", True), ("able", False)]


def test_rows_of_unequal_length_give_the_same_however_they_are_padded():
    torch.manual_seed(0)
    theta, lengths = torch.randn(1000, 1), torch.randint(10, 60, (1000,))
    x = (theta + torch.randn(1000, 60)).masked_fill(torch.arange(60) >= lengths[:, None], math.nan)
    estimator = posterior_nn()(theta, x, ["normal(0, 1)"], context=x * 0 + 1)
    assert "values" in used(estimator)
    rows = estimator.reader.observations(x[:1], x[:1] * 0 + 1)
    cut = rows.map(lambda part: part[:, : lengths[0]] if part.ndim > 1 else part)
    assert torch.allclose(estimator.compression(rows), estimator.compression(cut), atol=1e-5)
