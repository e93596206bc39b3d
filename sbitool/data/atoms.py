"""Atoms: values that recur exactly, such as a censored time or the code of a missed trial."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Atom = tuple[int, float]  # an entry of the flattened row, and its value in float32
_MOST_ATOMS = 4  # in one entry
_NEIGHBOURS = 7
_LEAST_COUNT = 4  # float32 alone makes pairs, and now and then a triple
_SPIKE = 10  # times the count of its neighbours, where values are rounded
_APART = 4  # steps of the grid


def find_atoms(rows: Tensor) -> tuple[Atom, ...]:
    """Those of host rows. A value of a grid is one only if it stands out from the grid."""
    columns = (table := rows.flatten(1).float()).numpy().T
    entries = recurring(table, _LEAST_COUNT).nonzero()[:, 0].tolist()
    return tuple((entry, value) for entry in entries for value in _of_column(columns[entry]))


def recurring(table: Tensor, times: int) -> Tensor:
    """Which columns of a host ``table (n, k)`` have some value at least so many ``times``."""
    ordered = table.T.numpy().copy(order="C")
    ordered.sort()
    return torch.from_numpy((ordered[:, times - 1 :] == ordered[:, : 1 - times]).any(1))


def _of_column(column: np.ndarray) -> list[float]:
    values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    if len(values) < 3:
        return []
    gaps = np.diff(values.astype(float))
    apart = np.minimum(np.append(gaps, np.inf), np.insert(gaps, 0, np.inf)) > _APART * gaps.min()
    if len(values) <= 2 * _NEIGHBOURS and (counts > 1).mean() > 0.5:  # a choice, or a small count
        found = apart & (counts >= _LEAST_COUNT)
    else:
        padded = np.pad(counts, _NEIGHBOURS, "reflect")
        usual = np.median(np.lib.stride_tricks.sliding_window_view(padded, 2 * _NEIGHBOURS + 1), 1)
        rounded = (counts == 2).sum() > 1 + len(values) / 100 or np.median(counts) > 1
        found = counts >= (_SPIKE * usual if rounded else _LEAST_COUNT)
        # Among whole numbers each has its own mass already.
        found &= apart | (values != values.round()).any()
    commonest = np.argsort(-counts[found], kind="stable")[:_MOST_ATOMS]
    return sorted(values[found][commonest].tolist())


def at_atoms(rows: Tensor, atoms: Sequence[Atom]) -> tuple[Tensor, Tensor]:
    """On the host: which atoms each row has ``(n, k)``, and the mask of those entries in ``rows``.

    They are compared in float32, so that a code of 0.1 is the same at either precision.
    """
    entries, values = map(torch.tensor, zip(*atoms, strict=True))
    flat = rows.detach().cpu().flatten(1)
    flags = flat[:, entries].float() == values.float()
    counts = torch.zeros(flat.shape).index_add(1, entries, flags.float())
    return flags, counts.view(rows.shape) > 0
