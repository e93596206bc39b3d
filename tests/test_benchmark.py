"""The benchmark's measures, references, store of results and tables. It needs no given folder."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import sbitool
from benchmarks import accuracy, exact, measures, problems, runs
from benchmarks.__main__ import main
from benchmarks.accuracy import Run
from benchmarks.problem import Case, Folder, Problem
from benchmarks.problems import made_up
from benchmarks.runs import Bench, Source
from benchmarks.solve import solve

NORMAL = measures.Moments(np.array([0.5, -1.0]), np.array([[0.04, 0.036], [0.036, 0.04]]))
LOW, HIGH = np.full(2, -3.0), np.full(2, 3.0)


def draws_of(moments, count=50_000):
    return np.random.default_rng(0).multivariate_normal(*moments, count)


@pytest.fixture
def folder(tmp_path):
    return Folder(None, tmp_path / "made")


def test_the_worst_direction_sees_what_no_single_parameter_shows():
    draws = draws_of((NORMAL.mean + [0.02, -0.02], 0.04 * np.eye(2)))
    found = measures.worst_direction(draws, NORMAL)
    wanted = {"shift": 0.2**0.5, "least": 1.9**-0.5, "most": 0.1**-0.5}
    assert found == pytest.approx(wanted, rel=0.05)
    single = measures.worst_parameter(draws, draws_of(NORMAL))
    assert single == pytest.approx({"shift": 0.1, "least": 1, "most": 1}, abs=0.02)


@pytest.mark.parametrize(
    ("figures", "word"),
    [
        ((0.5, 0.8, 1.25), "matches"),
        ((0.51, 1, 1), "usable"),
        ((1, 0.7, 1.6), "usable"),
        ((0, 0.69, 1), "off"),
        ((0, 1, 2.6), "badly wrong"),
        ((np.nan, 1, 1), "badly wrong"),
    ],
)
def test_the_words(figures, word):
    assert measures.word(*figures) == word


def test_each_reference_sampler_finds_a_known_posterior():
    score = stats.multivariate_normal(*NORMAL).logpdf
    tempered, evidence = exact.tempered(score, LOW, HIGH)
    assert evidence == pytest.approx(-np.log(36), abs=0.1)
    weighted = exact.importance(lambda theta: np.atleast_1d(score(theta)), np.zeros(2))
    for draws in tempered, weighted, draws_of(exact.on_grid(score, LOW, HIGH, 60)[0]):
        found = measures.worst_direction(draws, NORMAL)
        assert found == pytest.approx({"shift": 0, "least": 1, "most": 1}, abs=0.06)


@pytest.mark.parametrize("name", ["random_field", "quasars", "nuisances", "error_bars", "parts"])
def test_the_truths_scatter_about_the_exact_means_as_the_exact_sds_say(name, folder):
    cases = problems.named(name, folder).cases[:30]
    known = [(case.truth, *case.exact()) for case in cases]
    errors = [(truth - mean) / np.sqrt(spread.diagonal()) for truth, mean, spread in known]
    assert 0.75 < np.sqrt(np.mean(np.square(errors))) < 1.3


def test_reference_draws_are_read_from_the_given_folder_or_made_once(tmp_path):
    np.save(tmp_path / "given.npy", [1.0])
    folder = Folder(tmp_path, tmp_path / "made")
    assert folder.array("given.npy", pytest.fail) == 1
    assert folder.array("new/one.npy", lambda: np.array([2.0])) == 2
    assert folder.array("new/one.npy", pytest.fail) == 2


def test_names_groups_and_variants(folder):
    assert len(problems.expanded(problems.GROUPS)) > 40
    assert problems.expanded(["jobs:once", "dose:once"]) == [
        f"{name}:once" for name in ("decisions", "census", "dose")
    ]
    changed = problems.named("census:robust:one_round", folder)
    assert changed.options == {"robust": True, "rounds": 1}
    with pytest.raises(SystemExit, match="no problem or group 'dosis'"):
        problems.expanded(["dosis"])
    with pytest.raises(SystemExit, match="no variant 'twice'. It has once"):
        problems.named("dose:twice", folder)
    with pytest.raises(SystemExit, match="Pass --folder"):
        problems.named("arma", folder)


class Picky:
    """Exact, but for a shift that is its seed. It refuses an observation above 5."""

    def __init__(self, simulator, prior, seed, limit=5, **options):
        if options.get("broken"):
            raise RuntimeError("no luck")
        self.shift, self.limit = seed, limit

    def unchecked(self):
        return Picky(None, None, self.shift, limit=np.inf)

    def sample(self, shape, x, **options):
        if x > self.limit:
            raise sbitool.OutOfRange("too far out")
        return torch.from_numpy(draws_of(([x + self.shift], [[1]]), *shape))


def test_refusals_and_exceptions_are_results_and_the_table_has_medians(folder, monkeypatch):
    cases = [Case(x, lambda x=x: measures.Moments(np.array([x]), np.eye(1))) for x in (0, 9)]
    toy = Problem({}, lambda theta, rng: theta, cases, given_as=None, infer=Picky, draws=200_000)
    monkeypatch.setitem(problems.HOMES, "toy", made_up)
    monkeypatch.setitem(made_up.PROBLEMS, "toy", lambda folder: toy)
    batch = [Run("toy", 100, seed) for seed in (0, 1, 7)]
    batch.append(replace(batch[0], options={"broken": True}))
    done = [(run, solve(folder, **vars(run))) for run in batch]
    assert done[2][1]["cases"][1]["unchecked"]["shift"] == pytest.approx(7, abs=0.01)
    cells = accuracy.row(done)
    assert (cells["seeds"], cells["refused"]) == ("3 of 4", "3 of 6")
    assert cells["shift; widths"] == "1.00; 1.00 to 1.00"
    report = accuracy.report(done)
    assert "| toy | 100 | 3 of 4 | 1.00; 1.00 to 1.00 |" in report
    assert "refused: too far out" in report and "infer raised RuntimeError: no luck" in report


def test_a_result_is_kept_until_the_source_changes_and_a_failure_is_not(tmp_path, monkeypatch):
    (package := tmp_path / "sbitool").mkdir()
    (package / "__init__.py").write_text("one")
    (problem := tmp_path / "problem.py").write_text("one")
    answers = iter([{"unfinished": "killed"}, *({"number": n} for n in range(9))])
    monkeypatch.setattr(Bench, "_run", lambda *_: next(answers))

    def result(seed=0, **settings):
        bench = Bench(Source.named(str(tmp_path), tmp_path), tmp_path / "cache", **settings)
        return bench.result(solve, [problem], seed=seed)

    assert result() == {"unfinished": "killed"}
    assert result(only_kept=True) == {"unfinished": "not run"}
    assert [result()["number"], result()["number"], result(seed=1)["number"]] == [0, 0, 1]
    (package / "__init__.py").write_text("two")
    assert result()["number"] == 2
    (package / "__init__.py").write_text("one")
    assert [result()["number"], result(again=True)["number"]] == [0, 3]
    problem.write_text("two")
    assert result()["number"] == 4


def test_a_run_imports_the_sbitool_of_its_commit(tmp_path, monkeypatch, capsys):
    """That commit's package is a few lines, whose ``infer`` raises its own name."""
    (package := tmp_path / "sbitool").mkdir()
    (package / "__init__.py").write_text(
        "SbiWarning, Simulator = Warning, lambda *_, **__: None\n"
        "def infer(*_, **options): raise LookupError(f'committed, {options[\"noise\"]}')\n"
        "check = infer\n"
    )
    author = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for step in ["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "First"]:
        subprocess.run(["git", *step], cwd=tmp_path, check=True, capture_output=True)
    (package / "__init__.py").write_text("raise ImportError")
    monkeypatch.setattr(runs, "REPOSITORY", tmp_path)
    command = ["accuracy", "dose", "--seeds", "1", "--cache", str(tmp_path / "cache")]
    main([*command, "--on", "HEAD", "--with", "noise=normal(0.1)"])
    assert "infer raised LookupError: committed, normal(0.1)" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="neither a checkout of sbitool nor a commit"):
        main([*command, "--on", "nowhere"])


def test_the_help_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert "forecast_coverage" in capsys.readouterr().out
