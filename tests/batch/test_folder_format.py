"""Run folders of each format version must stay readable. Add versions here; change none."""

import json
from pathlib import Path

import pytest

from sbitool.batch.config import load_config
from sbitool.batch.folder import RunFolder

CONFIG = "data: {theta: theta.txt, x: x.txt}\nseed: 1\ntraining: {learning_rate: 1e-3}\n"
VERSION_1 = {
    "format": "sbitool-run",
    "format_version": 1,
    "identity": {
        "data.theta": '"4355a46b19d348dc2f57c046f8ef63d4538ebb936000f3c9ee954a27460dd865"',
        "data.x": '"4355a46b19d348dc2f57c046f8ef63d4538ebb936000f3c9ee954a27460dd865"',
        "seed": "1",
        "training.learning_rate": "0.001",
    },
}


def open_folder(record):
    files = {"old.yaml": CONFIG, "theta.txt": "1\n", "x.txt": "1\n", "run.json": json.dumps(record)}
    for name, text in files.items():
        Path(name).write_bytes(text.encode())
    return RunFolder(Path(), load_config(Path("old.yaml")))


def test_a_version_1_folder_is_known_as_its_configs_own(project):
    folder = open_folder(VERSION_1)
    assert folder.summary() is None
    for name in "config.yaml", "posterior.safetensors", "samples.csv", "report.html":
        Path(name).touch()
    Path("summary.json").write_text('{"verdict": "pass"}')
    assert folder.summary() == {"verdict": "pass"}


def test_a_newer_folder_is_refused(project):
    with pytest.raises(ValueError, match="version 2, from a newer release"):
        open_folder({"format": "sbitool-run", "format_version": 2})
