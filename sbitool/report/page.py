"""Fills the page: the verdict, then the estimates, the plots and how the run was made."""

from __future__ import annotations

import base64
import io
import math
import platform
import warnings
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import torch
from matplotlib import pyplot
from torch import Tensor

from .. import __version__, plots
from .._messages import SbiWarning
from .._random import seeded
from ..diagnostics.findings import Report
from ..diagnostics.pairs import draw, samples_slowly, take
from ..diagnostics.ranks import device_of

_HEADLINES = {
    "pass": "The checks found no fault in this posterior.",
    "warn": "Use this posterior with care.",
    "fail": "Do not rely on this posterior yet.",
}
_MOST_OBSERVATIONS, _MOST_IN_PAIRPLOT, _MOST_PANELS = 5, 8, 30
_DRAWS, _SLOW_DRAWS = 10_000, 2000
_DPI = 130


def render_page(report: Report) -> str:
    """The page as text, with its pictures and styles inside it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SbiWarning)
        draws = _draws_at_observed(report)
    notes = [*report.notes, *(str(w.message) for w in caught if w.category is SbiWarning)]
    with pyplot.ioff(), warnings.catch_warnings(action="ignore", category=SbiWarning):
        pictures = [_picture(*entry) for entry in _figures(report, draws)]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        report=report,
        headline=_HEADLINES[report.verdict],
        notes=notes,
        num_observations=0 if report.observed is None else len(report.observed),
        estimates=[[_estimate(column) for column in table.T] for table in draws],
        pictures=pictures,
        details=list(_flattened(_details(report))),
    )


def _draws_at_observed(report: Report) -> list[np.ndarray]:
    """Finite ``(n, d)`` draws for each of the first few observations."""
    if report.observed is None:
        return []
    count = _SLOW_DRAWS if samples_slowly(report.posterior) else _DRAWS
    with seeded(report.seed, device_of(report.posterior)):
        draws = draw(report.posterior, take(report.observed, slice(_MOST_OBSERVATIONS)), count)
    tables = draws.cpu().double().numpy().swapaxes(0, 1)
    return list(tables) if np.isfinite(tables).all() else []


def _estimate(draws: np.ndarray) -> list[str]:
    """The mean, sd and 95% interval, each to the third digit of the sd."""
    values = [draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975])]
    if values[1] <= 1e-14 * abs(values[0]):
        return [f"{value:.7g}" for value in (values[2], 0, *values[2:])]
    last = math.floor(math.log10(values[1])) - 2
    if -7 < last < 5:
        return [f"{round(value, -last) + 0:.{max(0, -last)}f}" for value in values]
    digits = [max(0, math.floor(math.log10(abs(value) or values[1])) - last) for value in values]
    return [f"{value:.{count}e}" for value, count in zip(values, digits, strict=True)]


def _figures(report: Report, draws: list[np.ndarray]) -> Iterator[tuple[str, str, Any]]:
    """Each figure with its title and caption."""
    names = report.names

    def first(count: int) -> str:
        return f" Only the first {count} parameters are drawn." if len(names) > count else ""

    if draws:
        which = "the observation" if len(draws) == 1 else "observation 0"
        caption = f"The posterior at {which}. Contours hold 68% and 95% of it."
        shown = slice(_MOST_IN_PAIRPLOT)
        figure, _ = plots.pairplot(draws[0][:, shown], labels=names[shown])
        yield "Posterior", caption + first(_MOST_IN_PAIRPLOT), figure
    yield from ((title, "", figure) for title, figure in report.figures.items())
    shown = slice(_MOST_PANELS)
    caption = (
        "Where the true value falls among the draws. Bars inside the grey band are right; "
        "a U is too narrow a posterior, a hump too wide, and a slope a shift."
    )
    figure, _ = plots.rank_plot(report.ranks[:, shown], labels=names[shown])
    yield "Ranks", caption + first(_MOST_PANELS), figure
    caption = "How often joint credible regions hold the truth. Below the band is overconfident."
    yield "Coverage", caption, plots.coverage_plot(report.coverage)[0]
    examples = report.examples[..., shown]
    if examples.isfinite().all():
        caption = "Medians and 90% intervals against the truth. A flat cloud was not learned."
        figure, _ = plots.recovery_plot(examples[0], examples[1:], labels=names[shown])
        yield "Recovery", caption + first(_MOST_PANELS), figure
    simulations, observed = report.simulations, report.observed
    if isinstance(simulations, Tensor) and isinstance(observed, Tensor):
        alike = simulations.ndim == 2 and simulations.shape[1:] == observed.shape[1:]
        if alike and simulations.isfinite().all():
            rows = report["observation"].numbers.get("far_rows") or [0]
            which = "The observation" if len(observed) == 1 else f"Observation {rows[0]}"
            caption = f"{which} against the simulations that the check used, before any fitting."
            yield "Observation", caption, plots.predictive_plot(simulations, observed[rows[0]])[0]
    if history := _history(report):
        yield "Training", "The loss in each epoch.", plots.loss_plot(history)[0]


def _simulations(history: list[dict[str, Any]]) -> int | None:
    """The rounds of ``infer`` each count their own, and a trainer's count all so far."""
    counts = [entry.get("num_simulations") for entry in history]
    return sum(filter(None, counts)) if "trained_on" in history[-1] else counts[-1]


def _history(report: Report) -> list[dict[str, Any]]:
    rounds = getattr(report.posterior, "history", None) or []
    return [entry for entry in rounds if isinstance(entry, dict) and entry.get("validation_loss")]


def _picture(title: str, caption: str, figure: Any) -> dict[str, Any]:
    image = io.BytesIO()
    try:
        figure.savefig(image, format="png", dpi=_DPI)
    finally:
        pyplot.close(figure)
    data = base64.b64encode(image.getvalue()).decode()
    return {"title": title, "caption": caption, "data": data, "inches": figure.get_figwidth()}


def _details(report: Report) -> dict[str, Any]:
    posterior = report.posterior
    described = posterior.describe() if hasattr(posterior, "describe") else {}
    return {
        "posterior": type(posterior).__name__,
        **{key: value for key, value in described.items() if key != "kind"},
        "simulations": _simulations(_history(report)) if _history(report) else None,
        "pairs checked": report.coverage.num_pairs,
        "device": device_of(posterior),
        "versions": {
            "sbitool": __version__,
            "torch": torch.__version__,
            "Python": platform.python_version(),
        },
        **report.details,
    }


def _flattened(details: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in details.items():
        if value is not None and (text := _as_text(value)):
            yield str(key).replace("_", " "), text


def _as_text(value: Any, nested: bool = False) -> str:
    if isinstance(value, Mapping):
        parts = [f"{key}: {_as_text(v, True)}" for key, v in value.items() if v is not None]
    elif isinstance(value, list | tuple):
        parts = [_as_text(entry, True) for entry in value]
    else:
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    return f"({', '.join(parts)})" if nested else ", ".join(parts)
