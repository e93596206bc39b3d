"""Where batches come from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

Batch = tuple[Tensor, ...]
_ENTRIES_AT_A_TIME = 2**15  # beyond this, torch would wake its threads


class Rows(Protocol):
    def __len__(self) -> int: ...

    def batches(self, size: int, shuffle: bool) -> Iterator[Batch]:
        """One pass over the rows, in batches of at most ``size``."""


class TensorRows:
    """Rows in memory: all, or those in ``index``. Batches are drawn where the tensors live.

    ``prepare`` turns each raw batch into the loss's arguments, so that large inputs can stay in
    their own dtype and on their own device.
    """

    def __init__(
        self,
        *tensors: Tensor,
        index: Tensor | None = None,
        prepare: Callable[..., Batch] | None = None,
    ) -> None:
        self.tensors, self.prepare = tensors, prepare
        self.index = torch.arange(len(tensors[0])) if index is None else index
        devices = {tensor.device for tensor in tensors}
        self.index = self.index.to(devices.pop() if len(devices) == 1 else "cpu")

    def __len__(self) -> int:
        return len(self.index)

    def batches(self, size: int, shuffle: bool) -> Iterator[Batch]:
        order = self.index
        if shuffle:
            order = order[torch.randperm(len(order), device=order.device)]
        whole, rest = divmod(len(order), size)
        every = [size] * whole + [rest] * (rest > 0 or not whole)
        if whole and 0 < 2 * rest < size:
            # A last batch of a few rows makes a noisy step, and one row breaks batch norm.
            every[-2:] = (size + rest + 1) // 2, (size + rest) // 2
        # Small batches are gathered several at a time, because each call costs more than its copy.
        entries = size * max(math.prod(tensor.shape[1:]) for tensor in self.tensors)
        several = max(1, _ENTRIES_AT_A_TIME // max(entries, 1)) if order.is_cpu else 1
        groups = [every[start : start + several] for start in range(0, len(every), several)]
        for rows, sizes in zip(order.split(list(map(sum, groups))), groups, strict=True):
            gathered = (t.index_select(0, rows.to(t.device)) for t in self.tensors)
            # Unlike split's views, these may be changed in place, as a user's module might.
            parts = ([t] if several == 1 else t.unsafe_split_with_sizes(sizes) for t in gathered)
            for batch in zip(*parts, strict=True):
                yield self.prepare(*batch) if self.prepare else batch


class StreamedRows:
    """The rows in ``index``, from a source that is cheap to read only in whole chunks.

    A pass takes the chunks in random order, about ``window`` rows at a time, and shuffles the rows
    of each window. ``read`` gets ascending row numbers, and ``chunks`` is as for ``by_chunk``.
    """

    def __init__(
        self,
        read: Callable[[Tensor], Batch],
        index: Tensor,
        chunks: Tensor,
        window: int,
        prepare: Callable[..., Batch],
    ) -> None:
        self.read, self.index, self.chunks = read, index.sort().values, chunks
        self.window, self.prepare = window, prepare

    def __len__(self) -> int:
        return len(self.index)

    def batches(self, size: int, shuffle: bool) -> Iterator[Batch]:
        order = by_chunk(self.index, self.chunks) if shuffle else self.index
        # Windows of equal size and of whole batches, so that none is poorly mixed.
        step = size * math.ceil(len(order) / math.ceil(len(order) / self.window) / size)
        windows = order.tensor_split(list(range(step, len(order) - size + 1, step)))
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self.read, windows[0].sort().values)
            for following in (*windows[1:], None):
                rows = TensorRows(*ahead.result(), prepare=self.prepare)
                if following is not None:
                    ahead = reader.submit(self.read, following.sort().values)
                yield from rows.batches(size, shuffle)


def by_chunk(index: Tensor, chunks: Tensor) -> Tensor:
    """``index`` with its chunks in random order. ``chunks`` has each row's chunk's first row."""
    return index[torch.randperm(len(chunks))[chunks[index]].argsort(stable=True)]
