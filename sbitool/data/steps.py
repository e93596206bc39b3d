"""A context for each step of x, such as the time and the error bar of each reading.

Those parts are ``(n, steps, ...)``, all of one width. Shorter rows end in NaN. A part or a column
named ``time`` orders the steps, one named ``error`` has their error bars, and any other column is a
covariate.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._messages import listed
from .._parts import ERROR, TIME, label
from .._tensors import Array, as_floats, extents, padded
from .columns import columns_of
from .fields import Field, Layout, is_ragged, table_names

Parts = dict[str, Tensor]


class Steps(NamedTuple):
    """``time`` and ``error`` ``(n, steps)``, and ``covariates (n, steps, k)``: host float64."""

    time: Tensor | None
    error: Tensor | None
    covariates: Tensor

    @property
    def table(self) -> Tensor:
        """``(n, steps, columns)``: all of them side by side, in this order."""
        named = [one[..., None] for one in (self.time, self.error) if one is not None]
        return torch.cat([*named, self.covariates], 2)


def step_columns(fields: Mapping[str, Field]) -> list[str]:
    """For each column of a context's steps: ``"time"``, ``"error"``, or ``""`` for a covariate."""
    names = [name for _, name in _columns(fields)]
    return [name if name in (TIME, ERROR) and names.count(name) == 1 else "" for name in names]


def steps_of(context: Mapping[str, Tensor], fields: Mapping[str, Field]) -> Steps | None:
    """What the context says of each step, or ``None`` if no part of it follows the steps."""
    if not (names := step_columns(fields)):
        return None
    table = _table(context, fields)
    time, error = (table[..., names.index(n)] if n in names else None for n in (TIME, ERROR))
    return Steps(time, error, table[..., [not name for name in names]])


def find_steps(x: Mapping[str, Array], context: Mapping[str, Array], blank: Layout) -> Layout:
    """``blank``, with what only the first rows can tell: which parts share their steps.

    A context that has an embedding for unequal rows is read apart from x.
    """
    known = _with_steps(
        {k: v for k, v in context.items() if not blank.context[k].ragged}, "context"
    )
    data = _with_steps(x if known else {}, "x")
    uneven = {v.shape[1] for k, v in known.items() if is_ragged(context[k]) or _is_cut(v)}
    declared = [rows.shape[1] for name, rows in data.items() if blank.x[name].ragged]
    named = [k for k in known if {TIME, ERROR} & {*map(_plain, columns_of(context[k]) or [k])}]
    if not (named or declared):  # several series side by side have their steps last
        data = {k: v for k, v in data.items() if uneven or v.shape[1] == max(v.shape[1:])}
    shared = declared or [rows.shape[1] for rows in data.values()]
    sizes = [known[name].shape[1] for name in ([*named, *known] if x else named)]
    sizes = [size for size in sizes if (size in shared or not x) and (declared or size > 1)]
    widths = uneven or set(sizes[:1])

    def follows(name: str, rows: Tensor) -> bool:
        if not uneven or rows.shape[1] in widths:
            return rows.shape[1] in widths
        beyond = rows[:, max(widths) :]
        return is_ragged(x[name]) or beyond.shape[1] > 0 and not _has_value(beyond).any()

    layout, ragged = Layout(dict(blank.x), dict(blank.context)), bool(uneven or declared)
    of_x = [name for name, rows in data.items() if follows(name, rows)]
    for name in of_x:
        # Beside a context that never ends early, a sequence may do so by itself.
        layout.x[name] = replace(blank.x[name], ragged=ragged, per_step=bool(uneven) or not ragged)
    for name in (name for name, rows in known.items() if rows.shape[1] in widths):
        layout.context[name] = Field(ragged=ragged, per_step=bool(of_x or not x))
    return layout


def aligned(x: Parts, context: Parts, layout: Layout, observed: bool) -> tuple[Parts, Parts]:
    """The parts with their steps checked, padded alike, and sorted by a named time."""
    fields = {name: field for name, field in layout.context.items() if field.per_step}
    columns, ragged = _columns(fields), any(field.ragged for field in fields.values())
    if not (ragged or {TIME, ERROR} & {name for _, name in columns}):
        return x, context
    own = {k: v for k, v in x.items() if layout.x[k].per_step or layout.x[k].ragged}
    width = max(rows.shape[1] for rows in (*own.values(), *map(context.__getitem__, fields)))
    known = {name: _widened(context[name], width) for name in fields}
    table = _table(known, fields)
    # A column with no NaN at all, as whole numbers must be, does not tell where a row ends.
    absent = table.isnan()
    needed = (~absent & absent.any(1).any(0)).any(2) & ragged
    for rows in own.values():
        needed[:, : rows.shape[1]] |= _has_value(rows)
    _check_columns(table, needed, columns, ragged)
    lengths = (~absent).all(2).sum(1)
    for name, rows in own.items():
        field, given = layout.x[name], lengths.clamp(max=rows.shape[1])
        whole = observed and ragged and field.per_step and not field.missing
        check_lengths(label("x", name), _has_value(rows).sum(1) if whole else given, lengths)
    own = {name: _widened(rows, width) for name, rows in own.items()}
    if ragged:
        known = {name: _blanked(rows, absent.any(2)) for name, rows in known.items()}
    if TIME in (names := step_columns(fields)):
        order = _order(_table(known, fields), names.index(TIME))
        own, known = ({k: _taken(v, order) for k, v in parts.items()} for parts in (own, known))
    return x | own, context | known


def context_lengths(context: Mapping[str, Tensor], fields: Mapping[str, Field]) -> Tensor:
    """How many steps each row has, once it is ``aligned``."""
    return extents(next(context[name] for name, field in fields.items() if field.per_step)).cpu()


def check_lengths(what: str, given: Tensor, lengths: Tensor) -> None:
    if len(rows := (given != lengths).nonzero()[:, 0]):
        raise ValueError(
            f"{what} and its context are of unequal length in row {listed(rows.tolist())}: the "
            f"first has {given[rows[0]]} steps of x and {lengths[rows[0]]} of context; expected a "
            "step of context for each step of x."
        )


def _check_columns(
    table: Tensor, needed: Tensor, columns: list[tuple[str, str]], ragged: bool
) -> None:
    if ragged:  # where the whole context has ended, its length is at fault and no one column
        lengths, ends = extents(table).cpu(), extents(torch.where(needed, 0, math.nan)).cpu()
        check_lengths("x", ends.maximum(lengths), lengths)

    def refuse(steps: Tensor, fault: str) -> None:
        if len(places := steps.nonzero()):
            raise ValueError(
                f"{fault} in row {listed(places[:, 0].unique().tolist())}, first at step "
                f"{places[0, 1]} (counted from 0). Correct that, or leave the step out."
            )

    for values, (what, name) in zip(table.unbind(2), columns, strict=True):
        if ragged or name in (TIME, ERROR):
            refuse(needed & ~values.isfinite(), f"{what} is missing or infinite beside a value")
        if name == ERROR:
            refuse((values < 0) & ~table.isnan().any(2), f"{what}, an error bar, is negative")


def _columns(fields: Mapping[str, Field]) -> list[tuple[str, str]]:
    """Each column of the context's steps: as a message calls it, and its plain name."""
    columns = []
    for name, field in fields.items():
        what = f"The {label('context', name)}"
        if field.per_step and field.columns:
            columns += [(f"{what}'s column {one!r}", _plain(one)) for one in field.columns]
        elif field.per_step:
            columns += [(what, _plain(name))] * math.prod(field.shape[1:])
    return columns


def _plain(name: str) -> str:
    return name.strip().lower()


def _table(context: Mapping[str, Tensor], fields: Mapping[str, Field]) -> Tensor:
    """``(n, steps, columns)``."""
    parts = (context[name].detach().cpu() for name, field in fields.items() if field.per_step)
    return torch.cat([rows[..., None].flatten(2).double() for rows in parts], 2)


def _order(table: Tensor, time: int) -> Tensor:
    """By time, with the padding last. The other columns decide among steps that share a time."""
    columns = table.numpy().transpose(2, 0, 1)
    return torch.from_numpy(np.lexsort([*columns, columns[time]]))


def _taken(rows: Tensor, order: Tensor) -> Tensor:
    if (order.diff(dim=1) > 0).all():
        return rows
    return rows[torch.arange(len(rows), device=rows.device)[:, None], order.to(rows.device)]


def _has_value(rows: Tensor) -> Tensor:
    """``(n, steps)`` on the host."""
    return (~rows.isnan())[..., None].flatten(2).any(2).cpu()


def _with_steps(parts: Mapping[str, Array], role: str) -> Parts:
    """Those that may have steps. A table's named columns are none."""
    field = Field(ragged=True)
    rows = {k: field.tensor(v, label(role, k)) for k, v in parts.items() if not table_names(v)}
    return {name: part for name, part in rows.items() if part.ndim > 1 and 0 not in part.shape[1:]}


def _is_cut(rows: Tensor) -> bool:
    """Whether some row has a first step, and NaN in its last."""
    last_lacks = rows[:, -1:].isnan().flatten(1).any(1).cpu()
    return rows.shape[1] > 1 and bool((_has_value(rows[:, :1])[:, 0] & last_lacks).any())


def _widened(rows: Tensor, width: int) -> Tensor:
    missing = width - rows.shape[1]
    return padded(as_floats(rows), 0, missing, 1, math.nan) if missing else rows


def _blanked(rows: Tensor, steps: Tensor) -> Tensor:
    """With NaN at those ``(n, steps)``."""
    if not (steps & _has_value(rows)).any():
        return rows
    mask = steps.reshape(*steps.shape, *[1] * (rows.ndim - 2)).to(rows.device)
    return as_floats(rows).masked_fill(mask, math.nan)
