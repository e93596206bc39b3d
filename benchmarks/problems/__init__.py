"""Every problem by name. A module's ``PROBLEMS`` maps names to functions of a ``Folder``."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from ..problem import VARIANTS, Folder, Problem
from . import (
    astronomy,
    biology,
    further,
    jobs,
    known_noise,
    made_up,
    posteriordb,
    tasks,
    trials,
    unseen,
)

MODULES = [posteriordb, biology, astronomy, further, unseen]
MODULES += [tasks, jobs, trials, made_up, known_noise]
HOMES = {name: module for module in MODULES for name in module.PROBLEMS}
GROUPS = {
    "posteriordb": list(posteriordb.PROBLEMS),
    "studies": [
        *("measles", "yoruba", "blowfly", "blowfly_own", "stat5", "random_field", "source_image"),
        *("tone:once", "tone", "quasars", "deblur", "nuisances"),
    ],
    "jobs": ["decisions", "census", "dose"],
    "tasks": list(tasks.PROBLEMS),
    "five_tasks": ["two_moons", "gaussian_mixture", "gaussian_linear", "slcp", "lotka_volterra"],
    "scarce_tasks": ["two_moons", "slcp", "bernoulli_glm", "sir", "lotka_volterra"],
    "trials": list(trials.PROBLEMS),
    "known_noise": list(known_noise.PROBLEMS),
    "further": list(further.PROBLEMS),
    "unseen": list(unseen.PROBLEMS),
    "made_up": list(made_up.PROBLEMS),
}


def _home(name: str) -> ModuleType:
    if (problem := name.partition(":")[0]) not in HOMES:
        raise SystemExit(f"There is no problem or group {problem!r}.\n\n{listing()}")
    return HOMES[problem]


def files_of(name: str) -> list[Path]:
    """The problem's module, and those of other problems that it imports."""
    used = [value for value in vars(_home(name)).values() if isinstance(value, ModuleType)]
    return [Path(module.__file__) for module in MODULES if module in (_home(name), *used)]


def named(name: str, folder: Folder) -> Problem:
    """``name`` is ``problem:variant:...``, and the variants apply in turn."""
    first, *variants = name.split(":")
    problem = _home(name).PROBLEMS[first](folder)
    for variant in variants:
        if variant not in (known := VARIANTS | dict(problem.variants)):
            raise SystemExit(f"{first} has no variant {variant!r}. It has {', '.join(known)}.")
        problem = known[variant](problem)
    return problem


def expanded(names: Iterable[str]) -> list[str]:
    """With each group replaced by its problems, which take its variants."""
    found = []
    for group, colon, variants in (name.partition(":") for name in names):
        found += [name + colon + variants for name in GROUPS.get(group, [group])]
    return list(dict.fromkeys(name for name in found if _home(name)))


def listing() -> str:
    grouped = {name for names in GROUPS.values() for name in names}
    lines = {f"the group {group}": names for group, names in GROUPS.items()}
    lines["other problems"] = [name for name in HOMES if name not in grouped]
    lines["variants of any problem"] = list(VARIANTS)
    return "\n".join(
        textwrap.fill(f"{title}: {', '.join(names)}", 100, subsequent_indent="  ")
        for title, names in lines.items()
    )
