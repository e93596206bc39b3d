import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sbitool
from sbitool._random import seeded
from sbitool._tensors import as_tensor

HEAVY = ["scipy", "pandas", "numba", "pyro", "nflows", "matplotlib", "zarr", "dask", "rich"]


@pytest.mark.parametrize(
    "code, unwanted",
    [
        ("import sbitool._prior_text, sbitool._constraint_text", ["torch"]),
        ("from sbitool import SNPE, BoxUniform, samplers; BoxUniform(0, 1).sample()", HEAVY),
    ],
)
def test_an_import_loads_only_what_it_needs(code, unwanted):
    check = f"{code}; import sys; loaded = set({unwanted}) & set(sys.modules); assert not loaded"
    subprocess.run([sys.executable, "-c", f"{check}, loaded"], check=True)


@pytest.mark.parametrize(
    "name, registers",
    [
        (
            "load",
            ["estimators.factor.FACTORS", "summaries.summary.SUMMARIES", "priors.part._KINDS"],
        ),
        ("check", ["diagnostics.checks.CHECKS", "estimators.factor.FACTORS"]),
    ],
)
def test_a_fresh_process_knows_every_kind(name, registers):
    root = Path(sbitool.__file__).parent
    modules = [
        ".".join(["sbitool", *file.relative_to(root).with_suffix("").parts])
        for file in root.rglob("*.py")
        if re.search(r"^@register|^FACTORS\[|^class .*\(\w*Part\)", file.read_text("utf-8"), re.M)
    ]
    kinds = "{" + ", ".join(f"*sbitool.{one}" for one in registers) + "}"
    code = f"from sbitool import {name}; import sbitool; known = {kinds}"
    code += f"; import {', '.join(modules)}; assert {kinds} == known, {kinds} - known"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manual_lists_every_public_name():
    listed = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    for name in [*sbitool.__all__, *sbitool.diagnostics.__all__, *sbitool.plots.__all__]:
        assert re.search(rf"`{name}\b", listed), name
    assert all(getattr(sbitool, name) for name in sbitool.__all__)


@pytest.mark.parametrize(
    "value",
    [
        [[1, 2], [3, 4]],
        [torch.tensor([1, 2]), torch.tensor([3, 4])],
        np.array([[4, 3], [2, 1]], np.uint16)[::-1, ::-1],
        np.array([[1, 2], [3, 4]], ">f4"),
        torch.tensor([[1, 2], [3, 4]], dtype=torch.bfloat16),
        pd.DataFrame({"b": [2.0, 4.0], "note": ["x", "y"], "a": pd.array([1, 3], "Int64")}),
    ],
)
def test_any_array_like_comes_through_the_door(value):
    assert as_tensor(value, "theta", ["a", "b"]).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("value", [None, "12", [[1, 2], [3]], [1j], {"a": 1}])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises((TypeError, ValueError), match="theta"):
        as_tensor(value, "theta")


def test_a_seed_repeats_and_leaves_the_global_generators_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    draws = []
    for _ in range(2):
        with seeded(3):
            draws.append((torch.rand(1).item(), np.random.rand()))
    assert draws[0] == draws[1]
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()
