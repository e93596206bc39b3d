"""The examples in configs/, each at a reduced size."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from sbitool.batch.schema import json_schema

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL = "--set training.max_num_epochs=3 --set samples=500"


@pytest.fixture(autouse=True)
def copy_of_configs(tmp_path, monkeypatch, plain_page):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(CONFIGS, "configs")


def test_the_json_schema_is_up_to_date():
    fix = "python -m sbitool.batch.schema > configs/config.schema.json"
    assert json.loads((CONFIGS / "config.schema.json").read_text()) == json.loads(json_schema()), (
        fix
    )


def test_stored_pairs(sbitool, summary):
    runpy.run_path("configs/make_pairs.py")
    sbitool(f"run configs/stored_pairs.yaml --out out {SMALL}")
    estimates = summary()["estimates"][0].values()
    assert [row["mean"] for row in estimates] == pytest.approx([0.5, -0.5, 1], abs=0.05)
    assert [row["sd"] for row in estimates] == pytest.approx([0.1] * 3, rel=0.25)


def test_the_outbreak_in_rounds(sbitool, summary):
    sbitool(f"run configs/outbreak.yaml --out out --set simulator.budget=2000 {SMALL}")
    assert summary()["rows"]["check"] == "fresh"
    assert summary()["estimates"][0]["recovery_rate"]["50%"] == pytest.approx(0.53, abs=0.2)


def test_an_outside_program(sbitool, summary):
    sbitool(f"run configs/outside_program.yaml --out out --set simulator.budget=300 {SMALL}")
    angles = [row["angle"]["mean"] for row in summary()["estimates"]]
    assert angles == pytest.approx([45, 30, 60], abs=8)
    assert "simulator.command (throw.awk)" in summary()["inputs"]


def test_the_sweep(sbitool, summary):
    path = Path("configs/sweep.yaml")
    small = path.read_text().replace("trials: 20", "trials: 2").replace("5000", "300")
    path.write_text(small + "training: {max_num_epochs: 2}\n")
    sbitool("sweep configs/sweep.yaml --out out")
    assert summary()["sweep"]["trials"] == 2 and len(summary()["sweep"]["best_settings"]) == 3


def test_the_slurm_script_gives_each_task_its_seed_and_folder(sbitool, project, summary):
    Path("sbitool").write_text('#!/bin/sh\necho "$@"\n')
    Path("sbitool").chmod(0o755)
    task = {
        "SLURM_ARRAY_TASK_ID": "3",
        "SLURM_CPUS_PER_TASK": "1",
        "PATH": f"{project}:{os.defpath}",
    }
    script = ["bash", "configs/slurm_array.sh", "tables.yaml"]
    line = subprocess.run(script, env=task, capture_output=True, text=True, check=True).stdout
    sbitool(*shlex.split(line))
    assert "seed: 3" in Path("runs/seed-3/config.yaml").read_text()
