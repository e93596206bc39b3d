"""Which rows the checks get, so that no posterior is judged on rows that it has seen."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

CHECK_ROWS = 1000
SCARCE_ROWS = 10_000
FOLDS = 5
LEAST_ROWS = 15  # so that each fold still trains on 10


def usable_rows(theta: np.ndarray, x: np.ndarray, allow_missing: bool) -> np.ndarray:
    """The numbers of the rows that are no failed simulations."""
    flat = x.reshape(len(x), -1)
    finite = np.isfinite(flat)
    whole = finite.any(1) & ~np.isinf(flat).any(1) if allow_missing else finite.all(1)
    rows = np.flatnonzero(whole & np.isfinite(theta).all(1))
    if len(rows) < LEAST_ROWS:
        raise ValueError(
            f"only {len(rows)} of the {len(x)} rows are usable (free of empty, NaN and infinite "
            f"entries); training and checking need at least {LEAST_ROWS}."
        )
    return rows


def choose_folds(rows: np.ndarray, seed: int) -> list[np.ndarray]:
    """Disjoint sets of at most a fifth of ``rows`` each, and ``CHECK_ROWS`` in all."""
    chosen = np.random.default_rng(seed).permutation(rows)[:CHECK_ROWS]
    return np.array_split(chosen, math.ceil(FOLDS * len(chosen) / len(rows)))


class CrossValidated:
    """A posterior for ``check`` that answers each row from the fold that left it out.

    Args:
        saved: The posterior that learned from all rows. It answers everything else.
        folds: For each fold its posterior and its left-out x, in the order of the check's pairs.
    """

    def __init__(self, saved: Any, folds: list[tuple[Any, np.ndarray]]) -> None:
        self._saved = saved
        self._posteriors = [posterior for posterior, _ in folds]
        owners = defaultdict(list)
        for fold, (_, x) in enumerate(folds):
            for row in x:
                owners[_key(row)].append(fold)
        # Rows with the same x come up in their order, once for draws and once for densities.
        self._for_draws = {key: cycle(turns) for key, turns in owners.items()}
        self._for_densities = {key: cycle(turns) for key, turns in owners.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._saved, name)

    def trained_on(self, theta: Tensor) -> Tensor:
        return torch.stack([fold.trained_on(theta) for fold in self._posteriors]).all(0)

    def sample_batched(self, sample_shape: tuple[int], x: Tensor) -> Tensor:
        def draw(posterior: Any, rows: list[int]) -> Tensor:
            return posterior.sample_batched(sample_shape, x[rows], show_progress_bars=False)

        return self._by_fold(draw, x, self._for_draws)

    def log_prob_batched(self, theta: Tensor, x: Tensor) -> Tensor:
        def score(posterior: Any, rows: list[int]) -> Tensor:
            return posterior.log_prob_batched(theta[:, rows], x[rows])

        return self._by_fold(score, x, self._for_densities)

    def _by_fold(
        self, call: Callable[[Any, list[int]], Tensor], x: Tensor, turns: dict[bytes, Any]
    ) -> Tensor:
        folds = np.array([next(turns[_key(row)]) for row in x.cpu().numpy()])
        groups = {fold: np.flatnonzero(folds == fold).tolist() for fold in np.unique(folds)}
        joined = torch.cat([call(self._posteriors[f], rows) for f, rows in groups.items()], dim=1)
        return joined[:, np.argsort(np.concatenate(list(groups.values()))).tolist()]


def _key(row: np.ndarray) -> bytes:
    return np.asarray(row, dtype=np.float64).tobytes()
