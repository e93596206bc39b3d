import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("line", "status", "word"),
    [
        ("--help", 0, "sweep"),
        ("run misspelt.yaml --out out", 2, "Did you mean 'training'?"),
        ("run no_column.yaml --out out", 2, "Did you mean 'rate'?"),
        ("sample none.safetensors", 2, "does not exist"),
        ("init new", 0, "sbitool run"),
    ],
)
def test_help_and_refusals_import_no_torch(tmp_path, line, status, word):
    (tmp_path / "pairs.csv").write_text("rate,x\n1.5,2.5\n")
    data = "data: {theta: pairs.csv, x: pairs.csv}\n"
    (tmp_path / "misspelt.yaml").write_text(data + "trainig: {}")
    (tmp_path / "no_column.yaml").write_text(data + "prior: {rat: 'beta(1, 1)'}")
    command = [sys.executable, "-X", "importtime", "-m", "sbitool", *line.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert result.returncode == status and word in result.stdout + result.stderr
    assert "typer" in imported and "torch" not in imported
    assert "Traceback" not in result.stderr
