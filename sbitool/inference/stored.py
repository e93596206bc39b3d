"""A store's pairs as a trainer holds them: theta in memory, and x on disk."""

from __future__ import annotations

import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._messages import Progress, listed, say, warn
from ..estimators import EstimatorSpec
from ..estimators.rows import read_rows, usable_rows
from ..priors import BasePrior
from ..simulation.store import Store
from . import screening
from .pairs import Origin


class StoredX:
    """The x of a store's usable rows, as they were when ``scan`` read them."""

    def __init__(self, store: Store, spec: EstimatorSpec) -> None:
        if store.x_shape is None:
            raise ValueError(
                f"The store {store.path} holds no successful simulation. Fill it with "
                "simulate(..., store=path)."
            )
        self.store, self.spec = store, spec
        self._event, self._dtype, self._size = store.x_shape, store.x_dtype, store.chunk_rows
        self._rows = np.zeros(0, int)
        self._marks: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def chunks(self) -> Tensor:
        """For each row, the place of the first row of its chunk."""
        return torch.from_numpy(np.searchsorted(self._rows, self._rows // self._size * self._size))

    def scan(self, held: Sequence[StoredX], show_progress: bool) -> tuple[Tensor, Tensor]:
        """Read the store once. Return the theta of rows not yet ``held``, and which x is usable."""
        new = self.store.status > 0
        for other in held:
            if other.store.path == self.store.path:
                new[np.flatnonzero(other.store.status[: len(new)])] = False
                # This is an error if the folder has since been filled anew.
                other._chunk(int(other._rows[0]) // other._size)
        count = -(-len(new) // self._size)
        thetas, kept = [], np.zeros(len(new), bool)
        with Progress("Reading the store, chunk", count, show_progress) as progress:
            for chunk in range(count):
                rows, theta, x = self._chunk(chunk)
                thetas.append(theta[new[rows]])
                if len(rows):
                    kept[rows] = usable_rows(read_rows(x, self.spec), self.spec).numpy()
                progress.advance()
        self._rows = np.flatnonzero(kept & new)
        return torch.from_numpy(np.concatenate(thetas)), torch.from_numpy(kept[new])

    def __getitem__(self, index: Tensor) -> Tensor:
        """The rows at an ascending ``index``, on the host. Each chunk is read once."""
        wanted = self._rows[index.numpy()]
        out = np.empty((len(wanted), *self._event), self._dtype)
        chunks, starts, counts = np.unique(
            wanted // self._size, return_index=True, return_counts=True
        )
        for chunk, start, count in zip(chunks.tolist(), starts, counts, strict=True):
            rows, _, x = self._chunk(chunk)
            place = slice(start, start + count)
            out[place] = x if count == len(x) else x[np.searchsorted(rows, wanted[place])]
        return read_rows(out, self.spec)

    def _chunk(self, chunk: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        start, stop = chunk * self._size, (chunk + 1) * self._size
        theta, x = (tensor.numpy() for tensor in self.store.read(start, stop))
        mark = zlib.crc32(theta.data)
        if self._marks.setdefault(chunk, mark) != mark:
            raise ValueError(
                f"The store {self.store.path} holds other pairs than when it was appended. "
                "Restore it, or append it to a new trainer."
            )
        return start + np.flatnonzero(self.store.status[start:stop]), theta, x


def open_store(path: str | os.PathLike[str] | Store) -> Store:
    if not isinstance(path, str | os.PathLike | Store):
        raise TypeError(
            f"append_store got a {type(path).__name__}; expected a store's folder or a Store. "
            "For pairs in memory, use append_simulations."
        )
    store = path if isinstance(path, Store) else Store(Path(path).expanduser())
    if len(store) < len(store.status):
        say(f"The store {store.path} has {len(store)} of its {len(store.status)} rows so far.")
    return store


def given_names(store: Store) -> list[str] | None:
    """The store's parameter names, unless they are only the default ones."""
    default = [f"theta_{index}" for index in range(len(store.names))]
    return None if store.names == default else list(store.names)


def matching_columns(store: Store, names: list[str] | None, dim: int | None) -> list[int]:
    """Where the store keeps each of the trainer's parameters."""
    if names is None or given_names(store) is None:
        if dim not in (None, len(store.names)):
            raise ValueError(
                f"The store {store.path} has {len(store.names)} parameters; expected {dim}."
            )
        return list(range(len(store.names)))
    if missing := [name for name in names if name not in store.names]:
        raise ValueError(
            f"The store {store.path} has the parameters {listed(store.names)}; expected "
            f"{listed(missing)} among them. Use the store's names in the prior."
        )
    return [store.names.index(name) for name in names]


def recorded_prior(store: Store) -> BasePrior | None:
    """The prior that filled the store, if the record alone can rebuild its density."""
    proposal = store.record["proposal"]
    prior = store.prior() if proposal["is_prior"] and not proposal["description"]["own"] else None
    return prior if prior is not None and prior.has_density else None


def origin_of(store: Store, theta: Tensor, columns: list[int], prior: BasePrior | None) -> Origin:
    """What the store's ``theta`` counts as, for a trainer that has this ``prior``."""
    proposal = store.record["proposal"]
    if not proposal["is_prior"]:
        truncated = proposal["description"].get("kind") == "truncated prior"
        return Origin.TRUNCATED_PRIOR if truncated else Origin.PROPOSAL
    if prior is None:
        return Origin.PRIOR
    recorded = recorded_prior(store)
    if recorded is not None and recorded.dim == prior.dim:
        # Densities are compared, because one prior has many spellings and column orders.
        ours, theirs = prior.log_prob(theta[:1000, columns]), recorded.log_prob(theta[:1000])
        same = torch.allclose(ours.cpu(), theirs, rtol=1e-3, atol=1e-2)
    else:
        same = not screening.unlike_prior(theta[:, columns], prior)
    if not same:
        warn(
            f"The store {store.path} was filled from another prior than the trainer's, so its "
            "pairs count as draws from a proposal."
        )
    return Origin.PRIOR if same else Origin.PROPOSAL
