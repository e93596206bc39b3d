import hashlib
import io
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sbitool as package
from sbitool.batch import draws, folds, inputs
from sbitool.batch.folder import RESULTS
from sbitool.diagnostics import limits
from sbitool.inference.learner import Learner
from sbitool.posteriors import Posterior

pytestmark = pytest.mark.usefixtures("project", "plain_page")


def contents(folder="out"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def calls():
    return Path("calls.log").read_text().splitlines()


def test_tables_give_the_right_posterior_and_a_full_summary(sbitool, summary):
    printed = sbitool("run tables.yaml --out out --set training.max_num_epochs=").stdout
    assert all(Path("out", name).is_file() for name in RESULTS)
    samples, found = pd.read_csv("out/samples.csv"), summary()
    assert samples.shape == (200, 2)
    assert samples.mean().to_dict() == pytest.approx({"a": 1.0, "b": -0.5}, abs=0.1)
    assert found["estimates"][0]["a"]["mean"] == pytest.approx(samples["a"].mean())
    assert 0.06 < found["estimates"][0]["a"]["sd"] < 0.2
    assert f"Verdict: {found['verdict']}" in printed
    assert (
        found["inputs"]["data.x"]["sha256"]
        == hashlib.sha256(Path("x.csv").read_bytes()).hexdigest()
    )
    assert found["versions"]["sbitool"] == package.__version__
    assert found["timings"]["total"] > found["timings"]["training"] > 0

    line = "sample out/posterior.safetensors --observed observed.csv -n 200 --seed 0"
    assert sbitool(line).stdout == Path("out/samples.csv").read_text()
    assert sbitool("sample out -n 200 --seed 1").stdout != Path("out/samples.csv").read_text()
    Path("wrong.csv").write_text("1.5,2.5,3.5\n")
    refusal = sbitool("sample out --observed wrong.csv", status=2)
    assert "expected (2,)" in refusal.stderr and not refusal.stdout


@pytest.mark.parametrize(("scarce_rows", "trained_on"), [(10_000, 200), (100, 160)])
def test_no_row_is_checked_by_a_network_that_saw_it(
    sbitool, summary, monkeypatch, scarce_rows, trained_on
):
    monkeypatch.setattr(folds, "SCARCE_ROWS", scarce_rows)
    monkeypatch.setattr(folds, "CHECK_ROWS", 200 if scarce_rows > 200 else 40)
    table = pd.read_csv("x.csv").to_numpy()
    theta = torch.tensor(pd.read_csv("theta.csv").to_numpy())
    sample_batched, checked = Posterior.sample_batched, []

    def watched(posterior, shape, x, **options):
        rows = [int(np.flatnonzero(table[:, 0] == float(value))[0]) for value in x[:, 0]]
        assert not posterior.trained_on(theta[rows]).any()
        assert not torch.isin(theta[rows, 0], posterior.held_out[0][:, 0]).any()
        checked.extend(rows)
        return sample_batched(posterior, shape, x, **options)

    monkeypatch.setattr(Posterior, "sample_batched", watched)
    # This one check compares those rows with the ones that trained the posterior.
    monkeypatch.setattr(limits.Optimism, "__call__", lambda *_: ())
    sbitool("run tables.yaml --out out")
    assert len(set(checked)) == summary()["rows"]["checked"] == folds.CHECK_ROWS
    assert summary()["rows"]["trained_on"] == trained_on
    assert sum("cross-validated" in note for note in summary()["notes"]) == (trained_on == 200)


@pytest.mark.usefixtures("one_fold")
def test_a_messy_copy_gives_the_same_draws(sbitool):
    sbitool("run tables.yaml --out out")
    tables = (pd.read_csv(name) for name in ("theta.csv", "x.csv"))
    both = pd.concat(tables, axis=1)[["b", "u", "v", "a"]].rename(columns={"a": "A"})
    text = both.assign(note="fine").to_csv(sep=";", decimal=",", lineterminator="\r\n")
    Path("both.txt").write_bytes(f"My runs\r\n\r\n{text}".encode("utf-16"))
    Path("column.txt").write_text("1.0D0\n-5.0D-1\n")
    changes = "--set data.theta=both.txt --set data.x=both.txt --set observed=column.txt"
    sbitool(f"run tables.yaml --out messy {changes}")
    assert Path("messy/samples.csv").read_text() == Path("out/samples.csv").read_text()


@pytest.mark.usefixtures("one_fold")
def test_thousands_of_observations_and_no_prior(sbitool, summary):
    observed = np.random.default_rng(1).uniform(-1.5, 1.5, (2000, 2))
    np.save("many.npy", observed)
    Path("theta.csv").write_text(Path("theta.csv").read_text().replace("a,b", "=a,[b]", 1))
    sbitool("run tables.yaml --out out --set observed=many.npy --set samples=20 --set prior=")
    samples = pd.read_csv("out/samples.csv")
    assert list(samples) == ["observation", "'=a", "[b]"]
    assert np.abs(samples.groupby("observation").mean().to_numpy() - observed).max() < 0.3
    assert len(summary()["estimates"]) == 2000
    assert "--observed" in sbitool("sample out", status=2).stderr
    printed = sbitool("sample out --observed many.npy -n 2").stdout
    assert pd.read_csv(io.StringIO(printed)).shape == (4000, 3)


@pytest.mark.usefixtures("one_fold")
def test_a_finished_run_is_left_alone_and_another_is_refused(sbitool, project):
    sbitool("run tables.yaml --out out")
    before = contents()
    assert "nothing to do" in sbitool("run tables.yaml --out out --set device=cpu").stderr
    assert "nothing to do" in sbitool("run out/config.yaml --out out").stderr
    assert "differs in seed" in sbitool("run tables.yaml --out out --set seed=1", status=2).stderr
    shutil.copytree(project, project / "moved", ignore=shutil.ignore_patterns("moved"))
    assert "nothing to do" in sbitool("run moved/tables.yaml --out moved/out").stderr
    Path("observed.csv").write_text("0.5,0.5\n")
    assert "differs in observed" in sbitool("run tables.yaml --out out", status=2).stderr
    assert contents() == before


def test_other_peoples_files_are_never_overwritten(sbitool):
    Path("config.yaml").write_text("mine")
    assert "already holds config.yaml" in sbitool("run tables.yaml --out .", status=2).stderr
    assert "is a file" in sbitool("run tables.yaml --out config.yaml", status=2).stderr
    assert Path("config.yaml").read_text() == "mine"


@pytest.mark.usefixtures("one_fold")
def test_one_failure_does_not_stop_the_other_configs(sbitool, summary):
    for name, shift in ("one", 0), ("two", 1):
        Path(name).mkdir()
        shutil.copy("simulated.yaml", f"{name}/run.yaml")
        Path(name, "constants.py").write_text(f"SHIFT = {shift}")
        body = "return theta + SHIFT + rng.normal(0, 0.1, theta.shape)"
        Path(name, "model.py").write_text(
            f"from constants import SHIFT\ndef simulate(theta, rng): {body}"
        )
    Path("wrong.yaml").write_text("prio: 1")
    result = sbitool("run one/run.yaml wrong.yaml two/run.yaml --out out --set rounds=1", status=2)
    assert "1 of 3 configs failed: wrong.yaml" in result.stderr
    means = [summary(f"out/{name}-run")["estimates"][0]["a"]["mean"] for name in ("one", "two")]
    assert means == pytest.approx([1, 0], abs=0.25)


@pytest.mark.usefixtures("one_fold")
def test_a_verdict_of_fail_exits_3_every_time_and_a_simulators_observation_is_answered(
    sbitool, summary
):
    line = "run simulated.yaml --out out --set rounds=1 --set observed=[1000,-500]"
    sbitool(line, status=3)
    assert summary()["findings"]["observation"]["verdict"] == "fail"
    assert len(pd.read_csv("out/samples.csv")) == 200 and not summary()["refused"]
    sbitool(line, "--strict", status=3)
    sbitool(line, "--no-strict")
    assert sbitool("sample out -n 200 --seed 0").stdout == Path("out/samples.csv").read_text()


@pytest.mark.usefixtures("one_fold")
def test_refused_observations_are_named_and_the_others_answered(sbitool, summary, monkeypatch):
    def answered(text):
        return pd.read_csv(io.StringIO(text))["observation"].unique().tolist()

    monkeypatch.setattr(draws, "_MOST_VALUES_AT_ONCE", 3 * 200 * 2)  # three observations
    np.save("many.npy", [[1, 0], [900, 0], [0, 1], [-1, 0], [0, -700], [1, 1]])
    line = "run tables.yaml --out out --set observed=many.npy --no-strict"
    for _ in "ab":
        assert "no draws: 1, 4 (counted" in sbitool(line, status=3).stderr
    assert answered(Path("out/samples.csv").read_text()) == [0, 2, 3, 5]
    means = [one and round(one["a"]["mean"]) for one in summary()["estimates"]]
    assert means == [1, None, 0, -1, None, 1] and summary()["refused"]["rows"] == [1, 4]

    refusal = sbitool("sample out --observed many.npy -n 5", status=2)
    assert "no draws: 1, 4" in refusal.stderr and "--unchecked" in refusal.stderr
    assert not refusal.stdout
    anyway = sbitool("sample out --observed many.npy -n 5 --unchecked")
    assert len(answered(anyway.stdout)) == 6

    assert "warning" in sbitool(line, "--unchecked").stderr
    assert len(answered(Path("out/samples.csv").read_text())) == 6
    sbitool(line, status=3)


def test_an_empty_row_among_the_observations_is_refused(sbitool):
    Path("observed.csv").write_text("u,v\n1,0\n,\n0,1\n")
    assert "empty cells after 1" in sbitool("run tables.yaml --out out", status=2).stderr


@pytest.mark.parametrize(("budget", "check"), [(300, "the rounds' own"), (1000, "fresh")])
def test_rounds_stay_within_the_budget_and_check_on_enough_pairs(sbitool, summary, budget, check):
    sbitool(f"run simulated.yaml --out out --set rounds=2 --set simulator.budget={budget}")
    rows = summary()["rows"]
    assert len(set(calls())) <= rows["simulations"] == budget
    assert (rows["check"], rows["checked"]) == (check, 100 if check == "fresh" else 270)
    assert "proposal, so the verdict" in " ".join(summary()["notes"])
    assert summary()["estimates"][0]["a"]["mean"] == pytest.approx(1, abs=0.25)


def test_sample_refuses_an_observation_beyond_the_rounds(sbitool):
    def wavy(theta):
        return theta + 0.8 * theta.sin() + 0.1 * torch.randn_like(theta)

    prior = dict.fromkeys("ab", "uniform(-10, 10)")
    options = {"budget": 600, "estimator": package.posterior_nn(), "rounds": 4, "seed": 0}
    package.infer(wavy, prior, observed=[0, 0], **options).save("local.safetensors")
    refusal = sbitool("sample local.safetensors --observed [5,0]", status=2)
    assert "out of range" in refusal.stderr and not refusal.stdout
    assert "warning" in sbitool("sample local.safetensors --observed [5,0] --unchecked").stderr
    assert "warning" not in sbitool("sample local.safetensors --observed [0.05,0]").stderr


@pytest.mark.usefixtures("one_fold")
def test_a_wrong_observation_is_refused_after_a_few_simulations(sbitool):
    result = sbitool("run simulated.yaml --out out --set observed=[1,2,3]", status=2)
    assert "expected (2,)" in result.stderr and len(set(calls())) <= 30
    sbitool("run simulated.yaml --out out --set rounds=1")


def test_a_broken_model_leaves_the_folder_free_for_the_mended_one(sbitool):
    Path("model.py").write_text("def simulate(theta):\n    raise RuntimeError('no licence')\n")
    assert "no licence" in sbitool("run simulated.yaml --out out", status=2).stderr
    Path("model.py").write_text("\nimport no_such_package\n")
    assert "line 2" in sbitool("run simulated.yaml --out out", status=2).stderr
    assert not Path("out").exists()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_store_brings_its_own_prior(sbitool, summary, monkeypatch, streamed):
    if streamed:
        monkeypatch.setattr(inputs, "MOST_BYTES_IN_MEMORY", 0)
    prior = {"a": "uniform(0, 1)", "b": "uniform(-2, 2)"}
    package.simulate(lambda theta: theta + 0.1 * torch.randn_like(theta), prior, 300, store="store")
    sbitool(
        "run tables.yaml --out out --set observed=[1,-0.5] --set prior= --set",
        "data={store: store}",
    )
    samples = pd.read_csv("out/samples.csv")
    assert samples["a"].max() < 1 and samples["b"].mean() == pytest.approx(-0.5, abs=0.25)
    rows = summary()["rows"]
    assert (rows["simulations"], rows["trained_on"]) == (300, 240 if streamed else 300)
    assert not any("trained the posterior" in note for note in summary()["notes"])


@pytest.mark.usefixtures("one_fold")
def test_a_dask_scheduler_gives_what_one_worker_gives(sbitool):
    from distributed import LocalCluster

    Path("model.py").write_text("def simulate(theta, rng): return rng.normal(theta, 0.1)")
    options = {"n_workers": 1, "processes": False, "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster:
        scheduler = f"scheduler={cluster.scheduler_address}"
        sbitool("run simulated.yaml --out dask --set rounds=1 --set", scheduler)
    sbitool("run simulated.yaml --out out --set rounds=1")
    assert Path("dask/samples.csv").read_text() == Path("out/samples.csv").read_text()


@pytest.mark.parametrize("method", ["nle", "nre", "fmpe"])
def test_the_method_is_passed_on(sbitool, monkeypatch, method):
    monkeypatch.setattr(folds, "CHECK_ROWS", 4)
    sbitool(f"run tables.yaml --out out --set method={method} --set estimator.hidden_features=24")
    assert method in str(package.load("out/posterior.safetensors").describe()).lower()


def test_missing_entries_and_a_named_embedding_are_passed_on(sbitool, summary, monkeypatch):
    monkeypatch.setattr(folds, "CHECK_ROWS", 40)
    pd.read_csv("x.csv").mask(np.eye(200, 2, dtype=bool)).to_csv("x.csv", index=False)
    Path("observed.csv").write_text("u,v\n1.0,\n")
    assert "allow_missing" in sbitool("run tables.yaml --out out", status=2).stderr
    estimator = "estimator={allow_missing: true, embedding_net: mlp, ensemble: 2}"
    sbitool("run tables.yaml --out out --set training.max_num_epochs= --set", estimator)
    estimates = summary()["estimates"][0]
    assert estimates["b"]["sd"] > 2 * estimates["a"]["sd"]
    assert not any("Dropped" in warning for warning in summary()["warnings"])


@pytest.mark.usefixtures("one_fold")
def test_a_killed_run_resumes_to_the_same_result(sbitool):
    stall = '    while len(theta) > 50 and Path("stall").exists(): Path("stalled").touch()\n'
    Path("model.py").write_text(
        Path("model.py").read_text().replace("    with", stall + "    with")
    )
    Path("stall").touch()
    line = "run simulated.yaml --out out --set rounds=1 --set simulator.budget=1000"
    process = subprocess.Popen([sys.executable, "-m", "sbitool", *line.split()])
    try:
        for _ in range(1200):
            if Path("stalled").exists() and len(package.Store("out/simulations/prior")) > 30:
                break
            time.sleep(0.1)
        assert "still going" in sbitool(line, status=2).stderr
    finally:
        process.kill()
        process.wait()
    Path("stall").unlink()
    first_call = calls()[1:11]
    Path("calls.log").unlink()
    saved = len(package.Store("out/simulations/prior"))
    sbitool(line)
    assert calls()[:10] == first_call  # made again, to see that the model is the same
    assert 30 < saved == 1000 - len(calls()[10:])
    sbitool(line.replace("--out out", "--out unbroken"))
    assert Path("unbroken/samples.csv").read_text() == Path("out/samples.csv").read_text()


def test_finished_training_is_not_repeated(sbitool, monkeypatch):
    sbitool("run tables.yaml --out out")
    samples = Path("out/samples.csv").read_text()
    Path("out/samples.csv").unlink()
    train = Learner.train

    def without_epochs(trainer, **options):
        return train(trainer, **options | {"callbacks": [lambda *_: pytest.fail("trained again")]})

    monkeypatch.setattr(Learner, "train", without_epochs)
    sbitool("run tables.yaml --out out")
    assert Path("out/samples.csv").read_text() == samples


def test_a_run_says_how_it_read_each_file(sbitool, summary, monkeypatch):
    monkeypatch.setattr(folds, "CHECK_ROWS", 20)
    pd.read_csv("theta.csv").rename_axis("run").assign(seed=7).to_csv("theta.csv")
    pd.read_csv("x.csv").rename_axis("run").assign(note="ok")[:0:-1].to_csv("x.csv")
    printed = sbitool("run tables.yaml --out out").stderr
    assert "199 rows of the columns a, b. Skipped run, seed (not asked for)." in printed
    x = summary()["reading"]["data.x"]
    assert (x["used"], x["note"]) == (["u", "v"], "Paired with theta.csv by run.")
    assert x["skipped"] == {"text": ["note"], "also in theta.csv": ["run"]}
    assert summary()["reading"]["observed"]["used"] == ["u", "v"]
    assert summary()["estimates"][0]["a"]["mean"] == pytest.approx(1, abs=0.15)


def test_constraints_cut_the_prior_and_a_phase_is_summarised_around_the_circle(
    sbitool, summary, monkeypatch
):
    monkeypatch.setattr(folds, "CHECK_ROWS", 20)
    changes = ["constraints=[b < a]", "prior.c=periodic(0, 1)", "observed=[0.5, 0.5, 1, 0]"]
    on_a_circle = "np.c_[theta[:, :2], np.cos(6.283 * theta[:, 2]), np.sin(6.283 * theta[:, 2])]"
    model = (
        Path("model.py").read_text().replace("    return", f"    theta = {on_a_circle}\n    return")
    )
    Path("model.py").write_text("import numpy as np" + model)
    changes.append("training.max_num_epochs=30")
    sbitool("run simulated.yaml --out out --set rounds=1", *(f"--set={c}" for c in changes))
    assert all(a > b for a, b, _ in map(json.loads, calls()))
    assert pd.read_csv("out/samples.csv").eval("b < a").all()
    phase, draws = summary()["estimates"][0]["c"], pd.read_csv("out/samples.csv")["c"]
    assert min(phase["50%"], 1 - phase["50%"]) < 0.1 and phase["sd"] < 0.7 * draws.std()


def test_a_robust_run_sets_a_wrong_entry_aside(sbitool, summary, monkeypatch):
    monkeypatch.setattr(folds, "CHECK_ROWS", 20)
    theta = pd.read_csv("theta.csv").to_numpy()
    np.save("x.npy", np.random.default_rng(0).normal(np.tile(theta, 4), 0.1))
    changes = ["data.x=x.npy", "observed=[1, 0, 1, 0, -1, 0, 1, 0]", "robust=true"]
    sbitool("run tables.yaml --out out", *(f"--set={change}" for change in changes))
    assert summary()["estimates"][0]["a"]["mean"] == pytest.approx(1, abs=0.15)
    assert package.load("out/posterior.safetensors").outliers().argmax() == 4
