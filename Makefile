# Each target makes its own environment in .venv, and again when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
RUN := $(VENV)/bin/python -m
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: demo test lint docs tutorials benchmark

demo: $(VENV)/.has-all
	$(RUN) sbitool demo --out demo

test: $(VENV)/.has-dev
	$(ONE_THREAD) $(RUN) pytest -q -n auto --maxprocesses 8 --dist loadfile

lint: $(VENV)/.has-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

docs: $(VENV)/.has-docs
	$(RUN) mkdocs build --strict

tutorials: $(VENV)/.has-dev
	SBITOOL_QUICK=0 $(RUN) pytest -v tests/test_tutorials.py

benchmark: $(VENV)/.has-benchmark
	$(ONE_THREAD) $(RUN) benchmarks.beside_sbi --device $(DEVICE)

$(VENV)/.has-%: pyproject.toml
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet torch==2.13.0 --editable ".[$*]"
	touch $@
