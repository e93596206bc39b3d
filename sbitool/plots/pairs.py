"""The pair plot: each parameter's marginal, and credible contours for each two."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any

import numpy as np

from .._tensors import column_names
from . import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GRID = 96
_MOST_BARS = 30


def pairplot(
    samples: Any,
    points: Any = None,
    limits: Any = None,
    *,
    labels: Sequence[str] | None = None,
    levels: Sequence[float] = (0.68, 0.95),
    figsize: tuple[float, float] | None = None,
) -> tuple[Figure, np.ndarray]:
    """Histograms on the diagonal, and credible contours below it.

    Args:
        samples: Draws of shape ``(n, d)``. A list of such arrays is overlaid; so is a dict,
            whose keys make the legend. Rows with NaN or infinity are dropped with a warning.
        points: True values to mark, ``(d,)`` or ``(k, d)``.
        limits: ``(low, high)`` for all parameters, or ``(d, 2)``. By default the axes show
            all but the most extreme draws, and every point.
        labels: The parameters' names. By default a DataFrame's columns.
        levels: The share of the draws inside each contour.
        figsize: Width and height in inches.

    Returns:
        The figure, and axes of shape ``(d, d)`` whose upper triangle is hidden.
    """
    given = _named_sets(samples)
    first = next(iter(given.values()))
    columns = column_names(first) if getattr(first, "ndim", 0) == 2 else None
    sets = {name: style.as_table(value, "samples", columns) for name, value in given.items()}
    dims = [table.shape[1] for table in sets.values()]
    dim = dims[0]
    if len(set(dims)) > 1:
        raise ValueError(f"The sets of samples have {dims} columns; expected the same in each.")
    if len(levels) == 0 or not all(0 < level < 1 for level in levels):
        raise ValueError(f"levels is {levels!r}; expected shares between 0 and 1, such as 0.95.")
    labels = style.parameter_labels(labels, first, dim)
    marks = _as_points(points, dim, columns)
    tables = list(sets.values())
    ranges = _default_limits(tables, marks) if limits is None else _as_limits(limits, dim)

    figure, axes = _triangle(dim, figsize)
    entries = {}
    for index, (name, table) in enumerate(sets.items()):
        discrete = [_is_discrete(column) for column in table.T]
        for i in range(dim):
            shown = _marginal(axes[i, i], table[:, i], ranges[i], discrete[i], style.color(index))
            entries[name] = shown
            for j in range(i):
                if discrete[i] or discrete[j] or len(table) < 50:
                    _scatter(axes[i, j], table[:, [j, i]], style.color(index))
                else:
                    _contours(axes[i, j], table[:, [j, i]], levels, style.color(index))
    whole = [all(_is_discrete(t[:, i]) and t[0, i] % 1 == 0 for t in tables) for i in range(dim)]
    for j, i in combinations_with_replacement(range(dim), 2):
        panel = axes[i, j]
        panel.set_xlim(ranges[j])
        _mark(panel, marks[:, j], None if i == j else marks[:, i])
        if i == dim - 1:
            style.value_axis(panel.xaxis, labels[j], ranges[j], whole=whole[j])
            panel.tick_params("x", labelrotation=45 if dim > 1 else 0)
        else:
            panel.set_xticks([])
        if i != j:
            panel.set_ylim(ranges[i])
        if j == 0 and i > 0:
            style.value_axis(panel.yaxis, labels[i], ranges[i], whole=whole[i])
        else:
            panel.set_yticks([])
    figure.align_labels([*axes[-1], *axes[:, 0]])
    if len(sets) > 1 or isinstance(samples, Mapping):
        style.legend(figure, entries, loc="upper right")
    return figure, axes


def _named_sets(samples: Any) -> dict[str, Any]:
    if isinstance(samples, Mapping | list | tuple) and not samples:
        raise ValueError("samples is empty; expected draws of shape (n, d).")
    if isinstance(samples, Mapping):
        return {str(name): value for name, value in samples.items()}
    if isinstance(samples, list | tuple) and style.as_array(samples[0], "samples").ndim == 2:
        return {f"samples {index + 1}": value for index, value in enumerate(samples)}
    return {"samples": samples}


def _as_points(points: Any, dim: int, columns: list[str] | None) -> np.ndarray:
    if points is None:
        return np.empty((0, dim))
    marks = style.as_array(points, "points", columns)
    if dim > 1 and marks.shape[-1:] != (dim,):
        raise ValueError(f"points has shape {marks.shape}; expected ({dim},) or (k, {dim}).")
    return np.where(np.isfinite(marks), marks, np.nan).reshape(-1, dim)


def _as_limits(limits: Any, dim: int) -> np.ndarray:
    ranges = np.atleast_2d(style.as_array(limits, "limits"))
    fits = ranges.shape in ((1, 2), (dim, 2)) and np.isfinite(ranges).all()
    if not fits or (ranges[:, 0] >= ranges[:, 1]).any():
        raise ValueError(
            f"limits is {ranges.tolist()}; expected one finite (low, high) with low below high, "
            f"or {dim} of them."
        )
    return np.broadcast_to(ranges, (dim, 2))


def _bulk(values: np.ndarray) -> np.ndarray:
    """The lowest and highest values along axis 0, leaving out far stragglers."""
    low, high = np.quantile(values, [0.02, 0.98], axis=0)
    reach = np.where(high > low, 0.5 * (high - low), np.inf)
    return np.stack([values.min(0).clip(low - reach), values.max(0).clip(None, high + reach)])


def _default_limits(tables: list[np.ndarray], marks: np.ndarray) -> np.ndarray:
    ranges = []
    for i in range(marks.shape[1]):
        ends = [marks[:, i]]
        for column in (table[:, i] for table in tables):
            reach = 0.5 * _spacing(column) if _is_discrete(column) else None
            ends += [_bulk(column)] if reach is None else [column - reach, column + reach]
        values = np.concatenate(ends)
        ranges.append(style.padded(np.nanmin(values), np.nanmax(values)))
    return np.array(ranges)


def _is_discrete(column: np.ndarray) -> bool:
    return len(np.unique(column)) <= max(1, min(_MOST_BARS, len(column) // 4))


def _spacing(column: np.ndarray) -> float:
    gaps = np.diff(np.unique(column))
    return float(gaps.min()) if len(gaps) else 0.0


def _triangle(dim: int, figsize: tuple[float, float] | None) -> tuple[Figure, np.ndarray]:
    side = min(1.5 * dim + 1.6, max(11.0, 0.8 * dim))
    width, height = figsize or ((4.0, 3.0) if dim == 1 else (side, side))
    # Fixed margins: Matplotlib's automatic layouts take minutes on hundreds of panels.
    margins = {"left": 1.1 / width, "bottom": 1.0 / height, "wspace": 0.08, "hspace": 0.08}
    margins |= {"right": 1 - 0.15 / width, "top": 1 - 0.15 / height}
    layout = {"layout": "none", "gridspec_kw": margins} if dim > 1 else {}
    figure, axes = style.panels(dim, dim, (width, height), **layout)
    for hidden in axes[np.triu_indices(dim, 1)]:
        hidden.set_visible(False)
    for panel in axes.diagonal():
        panel.spines["left"].set_visible(False)
    return figure, axes


def _marginal(panel: Axes, column: np.ndarray, limits: Any, discrete: bool, color: str) -> Any:
    """Draw one histogram with a peak of 1, so that narrow and wide ones share a panel."""
    panel.set_ylim(0, 1.08)
    look: dict[str, Any] = {"facecolor": (color, 0.25), "edgecolor": color, "linewidth": 1.2}
    if discrete:
        values, counts = np.unique(column, return_counts=True)
        width = 0.6 * _spacing(column) or 0.03 * (limits[1] - limits[0])
        return panel.bar(values, counts / counts.max(), width, **look)
    low, high = _bulk(column).clip(*limits)
    low, high = (low, high) if high > low else limits
    edges = np.linspace(low, high, int(np.clip(np.sqrt(len(column)), 8, 40)) + 1)
    if (column % 1 == 0).all() and high - low < 1e6:
        step = np.ceil(edges[1] - edges[0])  # else some bins hold more whole numbers than others
        edges = np.arange(np.floor(low) - 0.5, high + step, step)
    counts, _ = np.histogram(column, edges)
    return panel.stairs(counts / max(counts.max(), 1), edges, fill=True, **look)


def _scatter(panel: Axes, pairs: np.ndarray, color: str) -> None:
    """Draw the draws themselves, spreading equal values out so that their number shows."""
    spread = [0.25 * _spacing(column) if _is_discrete(column) else 0.0 for column in pairs.T]
    shown = pairs[:: len(pairs) // 1000 + 1]
    shown = shown + np.random.default_rng(0).uniform(-1, 1, shown.shape) * spread
    alpha = 0.25 if len(shown) > 100 else 0.8
    panel.plot(*shown.T, ".", color=color, alpha=alpha, markersize=3, markeredgewidth=0)


def _contours(panel: Axes, pairs: np.ndarray, levels: Sequence[float], color: str) -> None:
    from scipy.ndimage import gaussian_filter, map_coordinates

    # Smoothing along the principal axes keeps thin, tilted posteriors thin.
    low, high = _bulk(pairs)
    unit = (pairs - low) / (high - low)
    rotation = np.linalg.eigh(np.cov(unit.clip(0, 1).T))[1]
    turned = unit @ rotation
    start, end = _bulk(turned)
    if (end - start).min() < 1e-3:
        return _scatter(panel, pairs, color)
    start, cell = start - 0.1 * (end - start), 1.2 * (end - start) / _GRID
    cells = (turned - start) / cell
    counts = np.histogram2d(cells[:, 0], cells[:, 1], _GRID, [(0, _GRID)] * 2)[0]
    density = gaussian_filter(counts, 11 * len(pairs) ** (-1 / 6), mode="constant")
    at_draws = map_coordinates(density, cells.T - 0.5, order=1)
    heights = np.unique(np.quantile(at_draws, [1 - level for level in levels]).clip(1e-9))
    centres = np.moveaxis(np.indices(density.shape), 0, -1) + 0.5
    grid = (start + centres * cell) @ rotation.T * (high - low) + low
    surface = grid[..., 0], grid[..., 1], density
    shades = [(color, alpha) for alpha in np.linspace(0.15, 0.45, len(heights))]
    panel.contourf(*surface, [*heights, 2 * density.max()], colors=shades)
    panel.contour(*surface, heights, colors=color, linewidths=1.0)
    return None


def _mark(panel: Axes, across: np.ndarray, up: np.ndarray | None) -> None:
    if up is None:
        for value in across[np.isfinite(across)]:
            panel.axvline(value, color=style.INK, linestyle="--", linewidth=1.2)
    elif len(across):
        panel.plot(across, up, "P", color=style.INK, markeredgecolor="white", markersize=8)
