import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sbitool import BoxUniform, SbiWarning, Simulator, simulate
from sbitool.simulation.calls import DEFAULT_BATCHES, Schedule
from sbitool.simulation.simulator import CallSeed
from tests.simulation.models import global_noise, same


def toy(theta):
    return theta + 0.1 * torch.randn_like(theta)


def test_the_toy_model_has_its_noise(box):
    theta, x = simulate(toy, box, 5000, seed=0)
    assert theta.shape == x.shape == (5000, 2)
    assert theta.dtype == x.dtype == torch.float32
    assert (x - theta).std().item() == pytest.approx(0.1, rel=0.03)
    assert len((x - theta).unique(dim=0)) == len(theta.unique(dim=0)) == 5000


def test_a_seed_decides_the_pairs_and_leaves_the_global_generators(box):
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def reset():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    reset()
    expected = draws()
    reset()
    first = simulate(toy, box, 50, seed=3)
    assert draws() == expected
    assert torch.equal(first[1], simulate(toy, box, 50, seed=3)[1])
    assert not torch.equal(first[1], simulate(toy, box, 50, seed=4)[1])


def test_without_a_seed_torch_decides(box):
    torch.manual_seed(5)
    first, second = simulate(toy, box, 20)[1], simulate(toy, box, 20)[1]
    torch.manual_seed(5)
    assert torch.equal(simulate(toy, box, 20)[1], first)
    assert not torch.equal(first, second)


def test_seeds_hold_in_threads_and_a_thread_without_one_is_unharmed(box):
    def run(seed):
        return simulate(Simulator(global_noise, batched=False), box, 40, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(run, [1, None, 2, None, 1, None]))
    assert same(runs[0], run(1)) and same(runs[2], run(2)) and same(runs[4], run(1))
    noise = torch.cat([x - theta for theta, x in runs[1:]])
    assert len(noise.float().unique(dim=0)) == 200


def test_the_generators_are_independent_of_each_other_and_of_theta(box):
    def noise(theta, rng):
        return [torch.rand(()).item(), np.random.rand(), random.random(), rng.random()]

    columns = torch.cat(simulate(Simulator(noise, batched=False), box, 3000, seed=0), dim=1)
    columns = torch.cat([columns[1:], columns[:-1]], dim=1)
    assert (columns.T.corrcoef() - torch.eye(12)).abs().max() < 0.08


def test_row_seeds_do_not_collide():
    assert len({CallSeed(0, row, 1).word(0) for row in range(200_000)}) == 200_000


def test_a_longer_run_begins_with_a_shorter_one(box):
    short, long = (simulate(toy, box, rows, seed=0) for rows in (250, 3000))
    assert torch.equal(short[0], long[0][:250]) and torch.equal(short[1], long[1][:250])


@given(st.lists(st.integers(1, 8000), min_size=1, max_size=4, unique=True), st.integers(0, 700))
def test_calls_cover_each_row_once(ends, size):
    batches = ((0, size),) if size else DEFAULT_BATCHES
    starts, stops = zip(*Schedule(0, None, batches, sorted(ends)).spans(), strict=True)
    assert starts == (0, *stops[:-1]) and set(ends) <= set(stops) and stops[-1] == max(ends)
    assert all(
        0 < stop - start <= (size or 1000) for start, stop in zip(starts, stops, strict=True)
    )


ONE_ROW_FUNCTIONS = {
    "indexes": lambda theta: torch.stack([theta[1] + 1, theta[0] + 2]),
    "unpacks": lambda theta: (lambda a, b: (b + 1, a + 2))(*theta),
    "takes floats": lambda theta: [float(theta[1]) + 1, float(theta[0]) + 2],
    "sums": lambda theta: theta.sum(),
    "gives one value": lambda theta: theta.sum().reshape(1),
    "gives ten values": lambda theta: theta.sum() + torch.arange(10),
    "gives ten rows": lambda theta: theta + torch.zeros(10, 2),
    "gives three rows": lambda theta: torch.stack([theta[0], theta[1], theta[0]]),
}


@pytest.mark.parametrize("name", ONE_ROW_FUNCTIONS)
@pytest.mark.parametrize("rows", [1, 2, 3, 10, 100])
def test_a_function_of_one_row_needs_batched_false(box, name, rows):
    function = ONE_ROW_FUNCTIONS[name]
    for batch_size in (None, 2, 3, 10):
        with pytest.raises(ValueError, match="batched=False"):
            simulate(Simulator(function, batch_size=batch_size), box, rows)
    theta, x = simulate(Simulator(function, batched=False), box, rows)
    for row, result in zip(theta, x, strict=True):
        assert np.allclose(np.asarray(function(row)), result)


def only_four(theta):
    return theta.reshape(4, 2)[:, [1, 0]]


@pytest.mark.parametrize(
    ("simulator", "rows", "event"),
    [
        *((lambda theta: theta.squeeze() * 2, rows, (2,)) for rows in (1, 2, 11)),
        *((lambda theta: theta[:, 0].squeeze(), rows, (1,)) for rows in (1, 2, 11)),
        (lambda theta: theta[:, None].expand(-1, 10, 2), 10, (10, 2)),
        (torch.nn.BatchNorm1d(2), 20, (2,)),
        (Simulator(only_four, batch_size=4), 8, (2,)),
        (Simulator(lambda theta: theta[:1], batch_size=1), 3, (2,)),
    ],
)
def test_a_batched_function_is_never_refused(box, simulator, rows, event):
    x = simulate(simulator, box, rows)[1]
    assert x.shape == (rows, *event) and x.isfinite().all()


def test_the_probe_costs_one_real_row(box):
    seen = []
    theta, _ = simulate(lambda theta: seen.append(theta) or theta, box, 30)
    assert len(torch.cat(seen)) == 31
    assert torch.equal(torch.cat(seen).unique(dim=0), theta.unique(dim=0))


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
def test_a_function_may_change_its_input_and_reuse_its_output(box, arrays):
    buffer = np.zeros(2)

    def careless(theta):
        assert theta.dtype == (np.float64 if arrays == "numpy" else torch.float32)
        theta += 10
        buffer[:] = theta
        return buffer

    theta, x = simulate(Simulator(careless, batched=False, arrays=arrays), box, 40)
    assert theta.max() <= 1 and torch.allclose(x.float(), theta + 10)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.float16])
def test_x_keeps_its_dtype_until_a_row_fails(box, dtype, stored, tmp_path):
    def counts(theta, limit=2):
        assert (theta[:, 0] < limit).all()
        return (theta * 100).to(dtype)

    folders = [tmp_path / name if stored else None for name in "ab"]
    theta, x = simulate(counts, box, 60, seed=0, store=folders[0])
    assert x.dtype == dtype
    with pytest.warns(SbiWarning):
        _, holed = simulate(lambda theta: counts(theta, 0.8), box, 60, seed=0, store=folders[1])
    good = theta[:, 0] < 0.8
    assert holed[~good].isnan().all() and torch.equal(holed[good], x[good].to(holed.dtype))


def test_integers_followed_by_floats_are_not_cut(box):
    clipped = Simulator(lambda theta: max(0, theta[0] - 0.9), batched=False, arrays="numpy")
    theta, x = simulate(clipped, box, 100, seed=0)
    assert torch.equal(x[:, 0], (theta[:, 0].double() - 0.9).clamp_min(0))


def test_one_warning_counts_the_failures_by_cause(box):
    def fragile(theta):
        if theta[0] < 0.1:
            raise SystemExit(1) if theta[0] < 0.05 else KeyError("rate")
        return "text" if theta[0] > 0.9 else torch.ones(3) if theta[0] > 0.8 else theta

    with pytest.warns(SbiWarning) as caught:
        theta, x = simulate(Simulator(fragile, batched=False), box, 300, seed=0)
    counts = torch.histogram(theta[:, 0], torch.tensor([0, 0.05, 0.1, 0.8, 0.9, 1])).hist.int()
    causes = ["raised SystemExit", "raised KeyError", None, "wrong shape", "not numbers"]
    assert len(caught) == 1
    assert all(f"{n} {why}" in str(caught[0].message) for n, why in zip(counts, causes) if why)  # noqa: B905
    assert torch.equal(x.isfinite().all(dim=1), (theta[:, 0] >= 0.1) & (theta[:, 0] <= 0.8))


def test_an_odd_first_row_does_not_set_the_shape(box):
    first = simulate(toy, box, 1, seed=0)[0][0]
    ragged = Simulator(lambda row: row[:1] if torch.equal(row, first) else row, batched=False)
    with pytest.warns(SbiWarning, match="1 wrong shape"):
        assert simulate(ragged, box, 50, seed=0)[1].shape == (50, 2)


@pytest.mark.parametrize("batched", [True, False])
def test_a_simulator_that_always_fails_stops_the_run(box, batched):
    calls = []

    def broken(theta):
        calls.append(1)
        raise FileNotFoundError("no table of rates")

    with pytest.raises(ValueError, match="all failed.*no table of rates") as caught:
        simulate(Simulator(broken, batched=batched), box, 100_000)
    assert len(calls) < 40 and "in broken" in caught.value.__notes__[0]


@pytest.mark.parametrize("batched", [True, False])
def test_a_retry_reuses_the_seed(box, batched):
    seen = set()

    def flaky(theta):
        x, key = toy(theta), theta.numpy().tobytes()
        if key not in seen:
            seen.add(key)
            raise OSError("the licence server is busy")
        return x

    expected = simulate(Simulator(toy, batched=batched), box, 40, seed=0)[1]
    x = simulate(Simulator(flaky, batched=batched, retries=1), box, 40, seed=0)[1]
    assert torch.equal(x, expected)


def test_a_held_generator_is_seeded_and_put_back(box):
    held = np.random.default_rng(0)
    runs = [simulate(lambda theta: held.normal(size=theta.shape), box, 30, seed=1) for _ in "ab"]
    assert torch.equal(runs[0][1], runs[1][1])
    assert held.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("on_host", [False, True])
def test_the_simulator_gets_theta_where_it_can_use_it(box, device, on_host):
    offset = torch.ones(2, device="cpu" if on_host else device)
    prior = BoxUniform([0.0, 0.0], [1.0, 1.0], device=device)
    theta, x = simulate(lambda theta: toy(theta) + offset, prior, 30, seed=0)
    assert theta.device == x.device == device and x.isfinite().all()
    assert torch.equal(theta.cpu(), simulate(toy, box, 30, seed=0)[0])
    doubles = simulate(Simulator(lambda theta: theta, arrays="numpy"), box, 5, device=device)[1]
    assert doubles.device == device


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_simulations": 0}, "num_simulations"),
        ({"num_simulations": 2.5}, "num_simulations"),
        ({"num_workers": 0}, "num_workers"),
        ({"seed": -1}, "seed"),
        ({"load": False}, "store="),
        ({"store": 3}, "folder"),
        ({"device": "quantum"}, "does not exist"),
        ({"simulator": "./model"}, "CommandSimulator"),
    ],
)
def test_bad_arguments_are_named(box, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(**{"simulator": toy, "proposal": box, "num_simulations": 5} | arguments)


@pytest.mark.parametrize(
    "setting",
    [{"arrays": "jax"}, {"batch_size": 0}, {"timeout": 0}, {"timeout": "1"}, {"retries": -1}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        Simulator(toy, **setting)
