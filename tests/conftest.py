import gc
import os
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import second_device

GPUS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
DEVICES = [name for name, present in GPUS.items() if present] or ["second", "second-no-float64"]
if not any(GPUS.values()):
    second_device.install()  # before any test calls backward()
torch.set_num_threads(1)
os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

# These have few tests and take long. Begun last, one would leave the other cores idle.
SLOW_FILES = [
    "test_docs.py",
    "test_tutorials.py",
    "inference/test_data_kinds.py",
    "inference/test_rounds.py",
    "inference/test_infer_trials.py",
    "inference/test_long_data.py",
    "inference/test_dear.py",
    "diagnostics/test_trained.py",
    "examples/test_examples.py",
    "posteriors/test_hierarchy.py",
    "posteriors/test_robust.py",
    "batch/test_configs.py",
    "batch/test_named_data.py",
    "nets/test_triton.py",
    "test_placement.py",
]


def pytest_collection_modifyitems(items):
    """The slow files first, and then those with the most tests. Each keeps its own order."""
    slow = {Path(__file__).parent / name: place for place, name in enumerate(SLOW_FILES)}
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (slow.get(item.path, len(slow)), -counts[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the imported libraries again
    gc.set_threshold(20_000)  # at Python's 700, collections take 3% of the time


@pytest.fixture(autouse=True, scope="module")
def fixed_seed_for_a_modules_fixtures():
    """They run before any test's own seed, and would depend on which file ran last."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fixed_global_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_figure_outlives_its_test():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(params=DEVICES)
def device(request):
    """A real GPU, or else the stand-in with and without float64."""
    if request.param in GPUS:
        yield torch.empty(0, device=request.param).device
    else:
        yield second_device.install(float64=request.param == "second")
        second_device.install()
