"""SNPE beside ``sbi``: the same pairs, default settings and one thread each, in one run.

Run ``python -m benchmarks.beside_sbi [--device cuda] [--tasks ...] [--seeds 2]``, or with
``--rounds`` or ``--overheads``.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed

import sbitool

from .tasks import OTHER_TASKS, TASKS, Task, c2st

BUDGET = DRAWS = 10_000
EVERY_TASK = TASKS | OTHER_TASKS


def timed(device: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """The result, and the seconds until the device has finished."""
    wait = torch.get_device_module(torch.device(device).type).synchronize
    wait()
    start = time.perf_counter()
    result = call(*args, **kwargs)
    wait()
    return result, time.perf_counter() - start


@contextlib.contextmanager
def sbi_at_work() -> Iterator[None]:
    """sbi writes logs into the working directory, and progress on standard output."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # noqa: SIM117
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            yield


def sbi_trainer(task: Task, device: str) -> Any:
    from sbi.inference import NPE

    # sbi needs the prior's own tensors on the device.
    prior = task.prior if device == "cpu" else _moved(task.prior, device)
    return NPE(prior, density_estimator="nsf", device=device, show_progress_bars=False)


def _moved(prior: Any, device: str) -> Any:
    if isinstance(prior, torch.distributions.Independent):
        return type(prior)(_moved(prior.base_dist, device), 1)
    if isinstance(prior, torch.distributions.MultivariateNormal):
        return type(prior)(prior.loc.to(device), prior.covariance_matrix.to(device))
    arguments = {name: getattr(prior, name).to(device) for name in prior.arg_constraints}
    return type(prior)(**arguments, validate_args=False)


def run(trainer: Any, task: Task, device: str, seed: int) -> tuple[float, float, list[np.ndarray]]:
    """The seconds to train, the median seconds to draw, and the draws for three observations."""
    theta, x = (rows.to(device) for rows in task.pairs(BUDGET, seed))
    torch.manual_seed(seed)
    training = timed(device, trainer.append_simulations(theta, x).train)[1]
    posterior = trainer.build_posterior()
    observations = [task.reference(number)[0].to(device) for number in (1, 2, 3)]
    results = [
        timed(device, posterior.sample, (DRAWS,), x=x_o, show_progress_bars=False)
        for x_o in observations * 3
    ]
    sampling = statistics.median(seconds for _, seconds in results)
    return training, sampling, [draws.cpu().numpy() for draws, _ in results[:3]]


def one_round(tasks: list[Task], device: str, seeds: int) -> None:
    print("| task | seed | train, s | sbi | ratio | 10,000 draws, ms | sbi | ratio |")
    results, cases = [], list(itertools.product(tasks, range(seeds)))
    for task, seed in cases:
        trainer = sbitool.SNPE(task.prior, device=device, show_progress_bars=False)
        ours = run(trainer, task, device, seed)
        with sbi_at_work():
            theirs = run(sbi_trainer(task, device), task, device, seed)
        results.append((ours, theirs))
        print(
            f"| {task.name} | {seed} | {ours[0]:.1f} | {theirs[0]:.0f} | {theirs[0] / ours[0]:.1f} "
            f"| {1e3 * ours[1]:.1f} | {1e3 * theirs[1]:.0f} | {theirs[1] / ours[1]:.1f} |",
            flush=True,
        )
    for column, what in enumerate(["training", "10,000 draws"]):
        ratio = statistics.geometric_mean(b[column] / a[column] for a, b in results)
        print(f"{what}: {ratio:.1f} times faster")

    print("| task | C2ST | sbi |")
    pairs = [
        (task.reference(number + 1)[1], draws)
        for (task, _), sides in zip(cases, results, strict=True)
        for side in sides
        for number, draws in enumerate(side[2])
    ]
    # The timing is over, so the classifiers may share the cores.
    found = Parallel(-1)(delayed(c2st)(*pair) for pair in pairs)
    scores = np.reshape(found, (len(tasks), seeds, 2, 3)).mean((1, 3))
    for task, row in zip(tasks, scores, strict=True):
        print(f"| {task.name} | {row[0]:.3f} | {row[1]:.3f} |")
    print(f"mean C2ST: {scores[:, 0].mean():.3f}, sbi {scores[:, 1].mean():.3f}")
    print(f"worst difference: {(scores[:, 0] - scores[:, 1]).max():+.3f}")


def in_rounds(task: Task, device: str) -> None:
    """A whole ``infer`` beside five rounds of sbi's SNPE-C, simulation aside."""
    x_o, reference = task.reference(1)
    spent = 0.0

    def simulator(theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        nonlocal spent
        x, seconds = timed("cpu", task.simulate, theta, rng)
        spent += seconds
        return x

    def five_rounds() -> Any:
        trainer, rng = sbi_trainer(task, device), np.random.default_rng(0)
        proposal, theta = None, task.prior.sample((BUDGET // 5,)).to(device)
        for number in range(5):
            if number:
                theta = proposal.sample((BUDGET // 5,), show_progress_bars=False)
            x = torch.as_tensor(simulator(theta.cpu().double().numpy(), rng)).float().to(device)
            trainer.append_simulations(theta, x, proposal=proposal).train()
            proposal = trainer.build_posterior().set_default_x(x_o.to(device))
        return proposal

    options = {"observed": x_o, "seed": 0, "device": device, "show_progress_bars": False}
    wrapped = sbitool.Simulator(simulator, arrays="numpy")
    ours, seconds = timed(device, sbitool.infer, wrapped, task.prior, budget=BUDGET, **options)
    seconds, spent = seconds - spent, 0.0
    with sbi_at_work():
        theirs, other = timed(device, five_rounds)
        draws = [p.sample((DRAWS,), show_progress_bars=False).cpu().numpy() for p in (ours, theirs)]
    other -= spent
    print(
        f"rounds on {task.name}: {seconds:.0f} s, sbi {other:.0f} s: {other / seconds:.1f} times "
        f"faster; C2ST {c2st(reference, draws[0]):.3f}, "
        f"sbi {c2st(reference, draws[1]):.3f}"
    )


def warm_up(device: str) -> Any:
    task = TASKS["slcp"]
    trainer = sbitool.SNPE(task.prior, device=device, show_progress_bars=False)
    with warnings.catch_warnings(action="ignore"):
        trainer.append_simulations(*task.pairs(2000, 0)).train(max_num_epochs=1)
    posterior = trainer.build_posterior()
    posterior.sample((10,), x=task.reference(1)[0])
    return posterior


def overheads(device: str) -> None:
    def seconds(code: str) -> float:
        command = [sys.executable, "-c", code]
        return min(timed("cpu", subprocess.run, command, check=True)[1] for _ in range(5))

    ratio = seconds("from sbitool import SNPE") / seconds("import torch")
    print(f"from sbitool import SNPE: {ratio:.2f} times import torch")
    with tempfile.TemporaryDirectory() as cache:
        code = (
            f"import os; os.environ['NUMBA_CACHE_DIR'] = {cache!r}; "
            "from benchmarks.beside_sbi import warm_up; warm_up('cpu')"
        )
        cold, warm = (timed("cpu", subprocess.run, [sys.executable, "-c", code])[1] for _ in "12")
    print(f"the first compilation, once per installation: {cold - warm:.1f} s")

    posterior, x = warm_up(device), TASKS["slcp"].pairs(1000, 0)[1]
    many = timed(device, posterior.sample_batched, (1000,), x)[1]
    one = timed(device, posterior.sample, (1_000_000,), x[0])[1]
    print(f"1,000 draws for each of 1,000: {many / one:.2f} times 1,000,000 for one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tasks", nargs="*", choices=EVERY_TASK, default=list(EVERY_TASK))
    parser.add_argument("--rounds", action="store_true", help="compare whole runs in rounds")
    parser.add_argument("--overheads", action="store_true", help="time the import and compilation")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tasks = [EVERY_TASK[name] for name in options.tasks]
    warm_up(options.device)
    if options.rounds:
        for task in tasks:
            in_rounds(task, options.device)
    elif options.overheads:
        overheads(options.device)
    else:
        one_round(tasks, options.device, options.seeds)


if __name__ == "__main__":
    main()
