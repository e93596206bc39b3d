"""Who enters the race, and the columns that each has shown so far."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from .._rule import Choice
from ..data import Dataset, Field, Layout
from ..regression.scaling import Scaler
from .own import Function, OwnSummary, SummaryError
from .summary import SUMMARIES, Pairs, Summary

_LEAST_ENTRIES = 32  # a network reads fewer well enough


def is_long(field: Field) -> bool:
    return field.ragged or field.entries >= _LEAST_ENTRIES


def candidates(
    layout: Layout,
    dim: int,
    parts: Sequence[str] | None = None,
    own: Mapping[str, Function] | None = None,
) -> list[Summary]:
    """The user's ``own``, and each kind for each of the long ``parts`` that it suits, by cost."""
    parts = [name for name, field in layout.x.items() if is_long(field)] if parts is None else parts
    ours = [
        kind(part, layout, dim)
        for kind in sorted(SUMMARIES.values(), key=lambda kind: (kind.dear, kind.cost))
        for part in parts
        if kind.suits(layout.x[part], layout)
    ]
    return [*(OwnSummary(name, one, layout, dim) for name, one in (own or {}).items()), *ours]


class Entrant:
    """A summary with its ``choice``, and its columns of the first rows and the observation."""

    def __init__(self, summary: Summary, reason: str = "") -> None:
        self.summary, self.choice = summary, Choice("summary", summary.name, reason=reason)
        self.features = self.observed = self._raw = torch.empty(0, 0)
        self.scaler = Scaler(())

    @contextmanager
    def trial(self) -> Iterator[None]:
        """If the block raises, the summary loses. But the user is told of their own."""
        fault = None
        with self.choice.trial():
            try:
                yield
            except SummaryError as error:
                fault = error
        if fault:
            raise fault

    @property
    def failed(self) -> bool:
        return bool(self.choice.reason)

    def fit(self, pairs: Pairs) -> None:
        self._raw = torch.empty(0, 0)
        with self.trial():
            self.summary.fit(pairs)

    def show(
        self, pairs: Pairs, count: int, observed: Dataset | None, guess: Tensor | None = None
    ) -> bool:
        """Compute the first ``count`` rows, if it can. ``guess`` ends with the observed row."""
        if self.failed:
            return False
        with self.trial():
            if count > (done := len(self._raw)):
                rows = slice(done, count)
                new = self.summary.left_out(pairs, rows, None if guess is None else guess[rows])
                self._raw = torch.cat([self._raw, _sound(new)]) if done else _sound(new)
            self.scaler, self.features = scaled(self._raw[:count])
            self.observed = torch.zeros(self.scaler.shape)
            if observed is not None:
                columns = self.summary(observed, None if guess is None else guess[-1:])
                self.observed = self.scaler(_sound(columns))[0]
        return not self.failed


def scaled(columns: Tensor) -> tuple[Scaler, Tensor]:
    (scaler := Scaler(columns.shape[1:])).fit(columns)
    return scaler, scaler(columns)


def scaled_entries(
    parts: Sequence[tuple[str, str]], data: Dataset, observed: Dataset | None
) -> tuple[Tensor, Tensor]:
    """The entries of these parts, each a role and a name, in ``data`` and in the observation."""
    rows, own = [torch.empty(len(data), 0)], [torch.empty(0)]
    for role, name in parts:
        scaler, features = scaled(getattr(data, role)[name].flatten(1))
        rows.append(features)
        own.append(scaler(getattr(observed or data, role)[name][:1].flatten(1))[0])
    return torch.cat(rows, 1).nan_to_num(), torch.cat(own).nan_to_num()


def joined(data: Dataset, wider: Sequence[Dataset]) -> Dataset:
    return replace(Dataset.join([data, *(one[one.usable()] for one in wider)]), layout=data.layout)


def _sound(columns: Tensor) -> Tensor:
    if columns.ndim != 2 or not math.prod(columns.shape) or not columns.isfinite().all():
        raise ValueError(f"Its columns, of shape {tuple(columns.shape)}, are not finite (n, k).")
    return columns.detach()
