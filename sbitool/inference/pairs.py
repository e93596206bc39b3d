"""The pairs that a trainer holds, and their split into training and validation rows."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._tensors import has_float64
from ..estimators.rows import join_rows
from ..files.tensor_file import checksum
from ..nets.symbols import MOST_LABELS
from ..training import Rows, TensorRows
from ..training.rows import Batch, StreamedRows, by_chunk

if TYPE_CHECKING:
    from .stored import StoredX

LEAST_ROWS = 10
_MOST_VALIDATION_ROWS = 20_000
_MOST_PREPARED_ENTRIES = 2**25
_WINDOW_ENTRIES = 2**24


class Origin(IntEnum):
    """What a pair's theta was drawn from."""

    PRIOR = 0
    TRUNCATED_PRIOR = 1
    PROPOSAL = 2


@dataclass(frozen=True)
class Split:
    """Which rows are held out for validation, and the fraction that the user asked for."""

    held: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))
    fraction: float | None = None

    def indices(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The training and the validation rows among those ``wanted``, shuffled."""
        order = wanted[torch.randperm(len(wanted))]
        return order[~self.held[order]], order[self.held[order]]


class Pairs:
    """Raw rows in their own dtype. Theta is in memory, and x in memory or in stores."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.shapes: tuple[int, tuple[int, ...]] | None = None  # of theta and x, without n
        self._theta: list[Tensor] = []
        self._x: list[Tensor | StoredX] = []
        self._origins: list[Tensor] = []
        self._stay_put = False

    def __len__(self) -> int:
        return sum(map(len, self._origins))

    @property
    def origins(self) -> Tensor:
        return torch.cat(self._origins)

    @property
    def stores(self) -> list[StoredX]:
        return [part for part in self._x if not isinstance(part, Tensor)]

    def rows_within(self, entries: int) -> int:
        """How many rows hold that many numbers; at least one."""
        assert self.shapes is not None
        return max(1, entries // (self.shapes[0] + math.prod(self.shapes[1])))

    @property
    def _large(self) -> bool:
        return len(self) > self.rows_within(_MOST_PREPARED_ENTRIES)

    def add(
        self, theta: Tensor, x: Tensor | StoredX, origin: Origin, device: torch.device | None
    ) -> None:
        """Keep a copy on ``device``, by default the training device. A store stays on disk."""
        home = (device or self.device) if isinstance(x, Tensor) else torch.device("cpu")

        def kept(rows: Tensor) -> Tensor:
            # float64 waits on the host to be centred, if the device would round it.
            fits = rows.dtype != torch.float64 or has_float64(home)
            return rows.to(home if fits else "cpu", copy=True)

        shapes = theta.shape[1], tuple(x[torch.arange(1)].shape[1:])
        theta, x = kept(theta), kept(x) if isinstance(x, Tensor) else x
        self._theta.append(theta)
        self._x.append(x)
        self._origins.append(torch.full((len(theta),), origin, dtype=torch.int8))
        self.shapes = max(self.shapes or shapes, shapes)  # sequences may differ in length
        self._stay_put |= device not in (None, self.device)

    def _join(self) -> None:
        """Merge neighbouring parts in memory. Left until needed, so that appending stays cheap."""
        if len(self._theta) > 1:
            parts: list[Any] = []
            for in_memory, group in groupby(self._x, lambda part: isinstance(part, Tensor)):
                run: list[Any] = list(group)
                parts += [join_rows(run)] if in_memory and len(run) > 1 else run
            self._theta, self._x = [join_rows(self._theta)], parts

    def theta(self, index: Tensor) -> Tensor:
        """The parameters of these rows, on the host."""
        self._join()
        return self._theta[0][index.to(self._theta[0].device)].cpu()

    def take(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """These pairs, on the host."""
        ascending, places = index.sort()
        theta, pieces, start = self.theta(index), [], 0
        for part in self._x:
            inside = ascending[(ascending >= start) & (ascending < start + len(part))] - start
            if len(inside):
                pieces.append(part[inside].cpu())
            start += len(part)
        x = pieces[0] if len(pieces) == 1 else join_rows(pieces)
        return theta, x if ascending.equal(index) else x[places.argsort()]

    def covering_the_alphabet(self, index: Tensor) -> Tensor:
        """For each value in these rows' x, the first of the rows that has it."""
        known, found, size = np.empty(0), [], self.rows_within(2**16)
        for window in index.split(self.rows_within(_WINDOW_ENTRIES)):
            for rows, x in zip(window.split(size), self.take(window)[1].split(size), strict=True):
                entries = x.double().numpy().ravel()
                unknown = np.flatnonzero(~(np.isin(entries, known) | np.isnan(entries)))
                values, places = np.unique(entries[unknown], return_index=True)
                known = np.concatenate([known, values])
                found.append(rows[np.unique(unknown[places] // x[0].numel())])
                if len(known) > MOST_LABELS:  # which the embedding refuses
                    return torch.cat(found)
        return torch.cat(found)

    def describe(self) -> dict[str, Any]:
        """What tells these pairs from others, wherever they are kept."""
        digest, origins = hashlib.sha256(), self.origins
        for index in torch.arange(len(self)).split(self.rows_within(_WINDOW_ENTRIES)):
            theta, x = self.take(index)
            digest.update(checksum({"theta": theta, "x": x, "origin": origins[index]}).encode())
        size = f"{len(self)} pairs with theta of {theta.shape[1]} and x of {tuple(x.shape[1:])}"
        return {"pairs": size, "sha256": digest.hexdigest()}

    def _chunks(self) -> Tensor:
        """For each row, the first of the rows that are read together with it."""
        chunks, start = torch.arange(len(self)), 0
        for part in self._x:
            if self._large and not isinstance(part, Tensor):
                chunks[start : start + len(part)] = start + part.chunks
            start += len(part)
        return chunks

    def split(self, earlier: Split, fraction: float | None, wanted: Tensor) -> Split:
        """Extend the ``earlier`` split. Its rows change sides only for another ``fraction``.

        A large store gives whole chunks to validation, so that an epoch reads each chunk once.
        """
        total, fraction = len(self), fraction or earlier.fraction
        held = torch.zeros(total, dtype=torch.bool)
        held[: len(earlier.held)] = earlier.held
        settled = len(earlier.held) if fraction == earlier.fraction else 0
        order = by_chunk(torch.arange(settled, total), self._chunks())
        # Rows that were held out come first, because no weights have been fitted to them.
        order = torch.cat([order[held[order]], order[~held[order]]])
        share = fraction or min(0.1, _MOST_VALIDATION_ROWS / total)
        held[order] = torch.arange(len(order)) < round(share * len(order))
        # Each side needs two rows, whatever the fraction.
        for side in (True, False):
            lacking = 2 - int((held[wanted] == side).sum())
            held[wanted[held[wanted] != side][: max(lacking, 0)]] = side
        return Split(held, fraction)

    def rows(self, index: Tensor, prepare: Callable[..., Batch], with_origin: bool = False) -> Rows:
        """These rows for ``fit``: prepared once if they are small, and otherwise batch by batch.

        ``prepare`` takes theta and x, and ``with_origin`` also each row's ``Origin``.
        """
        self._join()
        extras = [self.origins] if with_origin else []

        def read(index: Tensor) -> Batch:
            return *self.take(index), *(extra[index] for extra in extras)

        x, window = self._x[0], self.rows_within(_WINDOW_ENTRIES)
        lazy: Rows
        if len(self._x) == 1 and isinstance(x, Tensor):
            lazy = TensorRows(self._theta[0], x, *extras, index=index, prepare=prepare)
        elif self._large:
            lazy = StreamedRows(read, index, self._chunks(), window, prepare)
        else:
            lazy = TensorRows(*read(index), prepare=prepare)
        with torch.no_grad():
            # What counts is the size once prepared: a long sequence may become a few counts.
            entries = len(self) * sum(part.numel() for part in prepare(*read(index[:1])))
            if self._stay_put or (self._large and entries > _MOST_PREPARED_ENTRIES):
                return lazy
            blocks = list(lazy.batches(min(window, 2**16), shuffle=False))
        return TensorRows(*(torch.cat(parts) for parts in zip(*blocks, strict=True)))
