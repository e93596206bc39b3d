"""Does ``check`` pass the posteriors that are right, and only those?

``python -m benchmarks.verdict_set train KEPT FOLDER`` trains a set of posteriors whose truth is
known, a third of them spoiled on purpose, and pickles each in KEPT. FOLDER is the
``posterior_database`` of a clone of github.com/stan-dev/posteriordb.
``python -m benchmarks.verdict_set judge KEPT LINES`` checks each, adds a JSON line for it to the
file LINES, and prints the tally. Both go on where they stopped, and take ``--only PATTERN``.
"""

from __future__ import annotations

import argparse
import json
import time
import warnings
from collections import Counter
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

import sbitool

from . import dear, posteriordb, robust
from .long_problems import exact_draws
from .real import word

JOBS = ["census", "dose"]
SERIES = ["hidden_markov", "mixture", "arma"]


class FirstHalf(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, : x.shape[1] // 2]


WAYS: dict[str, dict[str, Any]] = {
    "": {},
    "once": {"rounds": 1},
    "raw": {"estimator": sbitool.posterior_nn(embedding_net="none")},
    "half": {"estimator": sbitool.posterior_nn(embedding_net=FirstHalf())},
    "cut": {"training": {"max_num_epochs": 2}},
}


def runs() -> list[str]:
    """Each is PROBLEM-BUDGET-SEED, followed by the ways in which it differs from the defaults."""
    real, found = list(posteriordb.PROBLEMS), []
    for seed, name in product(range(3), real):
        found += [f"{name}-10000-{seed}", f"{name}-2000-{seed}"]
    # From the prior alone these are calibrated, but mostly far too wide: the hardest to tell.
    found += [f"{name}-2000-{seed}-once" for seed, name in product(range(2), real)]
    for seed, name in product(range(3), JOBS):
        found += [f"{name}-3000-{seed}", f"{name}-5000-{seed}-once"]
    for seed, (index, name) in product(range(3), enumerate(real + JOBS)):
        spoiled = ["half", "raw" if name in SERIES else "half", "cut"][(index + seed) % 3]
        found.append(f"{name}-2000-{seed}-{spoiled}{'-once' * ((index + seed) % 2)}")
    return found


def problem_named(name: str, folder: Path) -> posteriordb.Problem:
    if name == "census":
        exact = robust.exact_draws(robust.COUNTS)
        return posteriordb.Problem(robust.PRIOR, robust.count_birds, robust.COUNTS, exact)
    if name == "dose":
        x = dear.dose(dear.TRUTHS[:1], np.random.default_rng(0))[0]
        exact = exact_draws(partial(dear.dose_score, x=x), dear.TRUTHS[0])
        return posteriordb.Problem(dear.PRIOR, dear.dose, x, exact)
    return posteriordb.PROBLEMS[name](posteriordb.from_folder(folder))


def train(run: str, kept: Path, folder: Path) -> None:
    """Keep the posterior, its distance from the exact one, and the CPU seconds that it took."""
    name, budget, seed, *ways = run.split("-")
    problem = problem_named(name, folder)
    simulator = sbitool.Simulator(problem.simulate, arrays="numpy", batch_size=2000)
    options = {"budget": int(budget), "seed": int(seed), "show_progress_bars": False}
    options |= {key: value for way in ways for key, value in WAYS[way].items()}
    began = time.process_time()
    posterior = sbitool.infer(simulator, problem.prior, observed=problem.observed, **options)
    seconds = time.process_time() - began
    draws = posterior.sample((4000,), seed=0, show_progress_bars=False)
    distance = problem.distance(draws.cpu().numpy())
    (kept / f"{run}.pkl").write_bytes(cloudpickle.dumps((posterior, distance, seconds)))
    print(run, np.round(distance, 2), f"{seconds:.0f} s", flush=True)


def judge(path: Path) -> dict[str, Any]:
    posterior, (shift, least, most), seconds = cloudpickle.loads(path.read_bytes())
    name, budget, seed, *ways = path.stem.split("-")
    began = time.process_time()
    report = sbitool.check(posterior, seed=0, show_progress_bars=False)
    wrong = shift > 2 or most > 2.5 or least < 0.5
    return {
        "run": path.stem,
        "problem": name,
        "budget": int(budget),
        "seed": int(seed),
        "ways": ways,
        "shift": shift,
        "widths": [least, most],
        "truth": "wrong" if wrong else word(shift, least, most),
        "infer_seconds": seconds,
        "check_seconds": time.process_time() - began,
        **report.to_dict(),
    }


def tally(lines: list[dict[str, Any]]) -> None:
    spoiled = sum(bool(set(line["ways"]) - {"once"}) for line in lines)
    print(f"{len(lines)} posteriors, of which {spoiled} are spoiled on purpose")
    for truth in ("matches", "usable", "off", "wrong"):
        counts = Counter(line["verdict"] for line in lines if line["truth"] == truth)
        print(f"{truth:8}", *(f"{counts[word]:3} {word}" for word in ("pass", "warn", "fail")))
    # Real data may be rare under their model, however right the posterior is.
    matching = [line["findings"] for line in lines if line["truth"] == "matches"]
    for name in ("calibration", "information", "observation"):
        passes = sum(findings[name]["verdict"] == "pass" for findings in matching)
        print(f"{name} passes {passes} of the {len(matching)} that match")
    for name in dict.fromkeys(line["problem"] for line in lines):
        shares = [
            line["check_seconds"] / line["infer_seconds"]
            for line in lines
            if (line["problem"], line["budget"], line["ways"]) == (name, 10_000, [])
        ]
        if shares:
            print(
                f"{name}, 10,000 simulations: check takes {np.median(shares):.2f} of infer's time"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["train", "judge"])
    parser.add_argument("kept", type=Path)
    parser.add_argument("path", type=Path, metavar="FOLDER or LINES")
    parser.add_argument("--only", nargs="+", default=["*"], help="such as 'arma-*' or '*-half*'")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", sbitool.SbiWarning)

    def wanted(run: str) -> bool:
        return any(fnmatch(run, pattern) for pattern in options.only)

    if options.step == "train":
        options.kept.mkdir(parents=True, exist_ok=True)
        for run in filter(wanted, runs()):
            if not (options.kept / f"{run}.pkl").exists():
                train(run, options.kept, options.path)
        return
    with options.path.open("a+") as file:
        file.seek(0)
        lines = {line["run"]: line for line in map(json.loads, file)}
        for path in sorted(options.kept.glob("*.pkl")):
            if wanted(path.stem) and path.stem not in lines:
                line = lines[path.stem] = judge(path)
                print(json.dumps(line), file=file, flush=True)
                print(path.stem, line["truth"], line["verdict"], flush=True)
    tally([line for run, line in lines.items() if wanted(run)])


if __name__ == "__main__":
    main()
