"""Every notebook runs: at a reduced size, or in full with ``SBITOOL_QUICK=0``."""

import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIALS = Path(__file__).parents[1] / "tutorials"
NOTEBOOKS = sorted(TUTORIALS.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_it_is_stored_without_outputs_and_listed_in_the_course(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert f"({path.name})" in (TUTORIALS / "README.md").read_text(encoding="utf-8")


@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    quick = os.environ.get("SBITOOL_QUICK", "1")
    monkeypatch.setenv("SBITOOL_QUICK", quick)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)  # so that figures are drawn inline
    notebook = nbformat.read(path, as_version=4)
    timeout = 300 if quick == "1" else 3600
    options = {"timeout": timeout, "kernel_name": "python3", "shutdown_kernel": "immediate"}
    NotebookClient(notebook, **options).execute(cwd=tmp_path)
    assert any(cell.get("outputs") for cell in notebook.cells)
