"""The benchmark. Each run has a process of its own, and finished results are kept."""

from __future__ import annotations

import argparse
import inspect
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import yaml

from . import (
    accuracy,
    beside_sbi,
    camels,
    combinations,
    costs,
    moving_over,
    picture,
    problems,
    questions,
    refusals,
    verdicts,
)
from .accuracy import Run
from .runs import CACHE, REPOSITORY, Bench, Result, Source

# Each is a command. It takes the given folder, its other arguments are flags, and it gives "rows".
MEASUREMENTS: list[Callable[..., Result]] = [
    verdicts.faults,
    verdicts.wrong_likelihood,
    beside_sbi.speed,
    beside_sbi.mnle,
    moving_over.moving_over,
    camels.camels,
    combinations.combinations,
    refusals.own_refused,
    refusals.camels_refused,
    refusals.beyond_rounds,
    refusals.draw_time,
    questions.forecast,
    questions.forecast_coverage,
    questions.marginal,
    questions.survey,
    questions.population,
    questions.selection,
    questions.as_prior,
    costs.threads,
    costs.cores,
    costs.launches,
    costs.workers,
    costs.store,
    costs.reading,
    costs.samplers,
    costs.subjects,
]


def _setting(text: str) -> tuple[str, object]:
    key, value = text.split("=", 1)
    return key, yaml.safe_load(value)


def _seeds(options: argparse.Namespace) -> range:
    return range(options.first_seed, options.first_seed + options.seeds)


def _heading(bench: Bench) -> str:
    return f"\nOn {bench.source.name} (source {bench.source.state}):\n"


def _batches(benches: list[Bench], runs: list[Run], jobs: int) -> None:
    batches = [accuracy.run_all(bench, runs, jobs) for bench in benches]
    for bench, done in zip(benches, batches, strict=True):
        print(_heading(bench), accuracy.report(done), sep="\n")
        if done is not batches[0] and (ratio := accuracy.time_ratio(batches[0], done)):
            print(f"\nThe first source takes {ratio:.2f} times as long as this one.")


def _accuracy(benches: list[Bench], options: argparse.Namespace) -> None:
    """How close the posteriors are to the exact ones, and what they cost."""
    settings = options.check, options.draws, dict(options.options)
    each = product(problems.expanded(options.problems), options.budgets, _seeds(options))
    runs = [Run(name + options.mode, budget, seed, *settings) for name, budget, seed in each]
    _batches(benches, runs, options.jobs)


def _verdicts(benches: list[Bench], options: argparse.Namespace) -> None:
    """The verdicts on a set of posteriors, right and wrong, and on all kept runs with --check."""
    if not options.kept:
        _batches(benches, verdicts.verdict_set(_seeds(options)), options.jobs)
    for bench in benches:
        print(_heading(bench), verdicts.tally(bench), sep="\n")


def _picture(benches: list[Bench], options: argparse.Namespace) -> None:
    """The manual's pictures: each kind of data, and its posterior beside the exact one."""
    picture.draw(benches[0], options.names, options.budget, options.seed, options.to)


def _flags(job: Callable[..., Result]) -> dict[str, object]:
    return {p.name: p.default for p in list(inspect.signature(job).parameters.values())[1:]}


def _measure(job: Callable[..., Result], benches: list[Bench], options: argparse.Namespace) -> None:
    given = {name: getattr(options, name) for name in _flags(job)}
    values = [value if isinstance(value, list | tuple) else [value] for value in given.values()]
    runs = [dict(zip(given, some, strict=True)) for some in product(*values)]
    files = [Path(module.__file__) for module in problems.MODULES]
    for bench in benches:
        results = [bench.result(job, files, **arguments) for arguments in runs]
        rows = [row for result in results for row in result.get("rows", [result])]
        print(_heading(bench), accuracy.markdown(rows), sep="\n")
        ratios = [result["times as fast"] for result in results if "times as fast" in result]
        for work in ratios[0] if ratios else ():
            mean = statistics.geometric_mean(ratio[work] for ratio in ratios)
            print(f"\nAs a geometric mean, {work} is {mean:.1f} times as fast.")


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("--folder", type=Path, help="data and reference draws, laid out as docs/benchmarks.md says")
    add("--on", nargs="+", metavar="SOURCE", help="commits or checkouts; by default this checkout")
    add("--cache", type=Path, default=CACHE, help="where results are kept")
    add("--again", action="store_true", help="measure even what is kept")
    add("--kept", action="store_true", help="print what is kept, and measure nothing")
    add("--limit", type=float, metavar="SECONDS", help="give up a run after this long")
    add("--threads", type=int, default=1, help="of each run")
    batch = argparse.ArgumentParser(add_help=False, parents=[common])
    add = batch.add_argument
    add("--seeds", type=int, default=3, help="how many")
    add("--first-seed", type=int, default=0)
    add("--jobs", type=int, default=1, help="runs at once, which makes their times mean less")
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser(
        "accuracy",
        parents=[batch],
        help=_accuracy.__doc__,
        epilog=problems.listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.set_defaults(command=_accuracy, mode="")
    add = command.add_argument
    add("problems", nargs="+", metavar="NAME[:VARIANT...]", help="problems, or groups of them")
    add("--budgets", nargs="+", type=int, default=[None], help="by default each problem's own")
    add("--once", dest="mode", action="store_const", const=":once", help="blind to the data")
    add("--rounds", dest="mode", action="store_const", const=":rounds", help="aimed at the data")
    add("--check", action="store_true", help="also give the verdict")
    add("--draws", type=int, help="for each observation; by default the problem's own")
    more = {"dest": "options", "nargs": "+", "type": _setting, "default": []}
    add("--with", metavar="KEY=VALUE", help="further arguments of infer, in YAML", **more)

    command = commands.add_parser("verdicts", parents=[batch], help=_verdicts.__doc__)
    command.set_defaults(command=_verdicts)

    command = commands.add_parser("picture", parents=[common], help=_picture.__doc__)
    command.set_defaults(command=_picture)
    add = command.add_argument
    add("names", nargs="*", metavar="NAME", help=f"by default {', '.join(picture.PICTURES)}")
    add("--budget", type=int, help="by default each problem's own")
    add("--seed", type=int, default=0)
    add("--to", type=Path, default=REPOSITORY / "docs" / "images", help="the folder")

    for job in MEASUREMENTS:
        about = (job.__doc__ or "").replace("%", "%%")  # argparse formats it
        command = commands.add_parser(job.__name__, parents=[common], help=about)
        command.set_defaults(command=partial(_measure, job))
        for name, default in _flags(job).items():
            if isinstance(default, tuple):
                kind = {"nargs": "+", "type": type(default[0])}
            else:
                kind = {"action": "store_true"} if default is False else {"type": type(default)}
            command.add_argument(f"--{name}", default=default, help=f"default: {default}", **kind)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.folder and not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    cache, folder = options.cache.resolve(), options.folder and options.folder.resolve()
    sources = [Source.named(name, cache) for name in options.on or [os.path.relpath(REPOSITORY)]]
    settings = options.threads, options.limit, options.again, options.kept
    options.command([Bench(source, cache, folder, *settings) for source in sources], options)


if __name__ == "__main__":
    main()
