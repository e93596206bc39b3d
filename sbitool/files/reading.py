"""Simulations and observations from files. Imports torch only to read a ``.pt`` file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from .._messages import listed, warn
from .arrays import OPENERS, Arrays, as_records, check_size
from .table import Table, find_columns, fold
from .text import read_text

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".tab", ".out")
Source = str | os.PathLike[str]


def split_source(source: Source) -> tuple[Path, str | None]:
    """``file.npz:key`` as the file and the key."""
    suffixes = "|".join(map(re.escape, OPENERS))
    match = re.fullmatch(rf"(.*?(?:{suffixes})):(.+)", str(source), re.IGNORECASE)
    if match and not Path(source).is_file():
        return Path(match[1]), match[2]
    return Path(source), None


def check_file(path: Path) -> None:
    """Raise an error, with the nearest name in its folder, unless ``path`` is a file."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; expected a file.")
    if not path.is_file():
        others = [other.name for other in path.parent.glob("*")]
        nearest = get_close_matches(path.name, others, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"the file {path} does not exist.{hint}")


def read_table(
    source: Source,
    columns: Sequence[str] | None = None,
    *,
    key: str | None = None,
    size: int | None = None,
) -> Table:
    """The numbers in a file. Every fault is a ``ValueError`` that names the file.

    Args:
        source: A path, or ``path:key`` for one array among several.
        columns: The columns to pick, where the file names its columns.
        key: The array to take if the file has several and ``source`` names none.
        size: The number of values expected in a row, which settles some ambiguous text files.
    """
    path, named_key = split_source(source)
    check_file(path)
    suffix = path.suffix.lower()
    try:
        if suffix in TEXT_SUFFIXES:
            check_size([path.stat().st_size], 1)
            return read_text(path, columns, size or (len(columns) if columns else None))
        if suffix not in OPENERS:
            known = listed([*TEXT_SUFFIXES, *OPENERS], most=20)
            raise ValueError(f"its extension is not one of {known}. Save it in one of those forms.")
        with OPENERS[suffix](path) as arrays:
            return _as_table(_choose(arrays, named_key, key, columns), columns)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except Exception as error:  # each library reports a damaged file with types of its own
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise ValueError(f"{path}: it cannot be read as a {suffix} file ({cause}).") from None


def _choose(
    arrays: Arrays, named: str | None, usual: str | None, columns: Sequence[str] | None
) -> np.ndarray:
    keys = [key for key in arrays if key]
    if named is not None:
        if named.strip("/") in keys:
            return arrays[named.strip("/")]()
        nearest = get_close_matches(named, keys, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"there is no array {named!r}; the named ones are [{listed(keys)}].{hint}")
    if "" in arrays or len(keys) == 1:
        return arrays["" if "" in arrays else keys[0]]()
    if columns and {fold(name) for name in columns} <= {fold(key) for key in keys}:
        parts = [arrays[keys[j]]() for j in find_columns(keys, columns)]
        return as_records(dict(zip(columns, parts, strict=True)))
    if usual in keys:
        return arrays[usual]()
    if not keys:
        raise ValueError("it holds no array.")
    raise ValueError(f"it holds the arrays {listed(keys)}. Name one, as in file:{keys[0]}.")


def _as_table(array: np.ndarray, columns: Sequence[str] | None) -> Table:
    names, skipped = None, []
    if array.dtype.names:
        fields = list(array.dtype.names)
        skipped = [name for name in fields if array.dtype[name].kind not in "biuf"]
        if columns and not all(name.isdigit() for name in fields):
            names = [fields[j] for j in find_columns(fields, columns)]
        else:
            names = [name for name in fields if name not in skipped]
        if not names or set(names) & set(skipped):
            raise ValueError(f"the columns {listed(skipped)} do not hold one number per row.")
        array = np.column_stack([np.atleast_1d(array[name]) for name in names])
        names = None if all(name.isdigit() for name in names) else names
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds values of type {array.dtype}; expected real numbers.")
    if array.size == 0:
        raise ValueError(f"it holds an empty array, of shape {array.shape}.")
    return Table(np.atleast_1d(array), names, skipped=skipped)


def read_observations(
    source: Source, shape: Sequence[int] | None = None, names: Sequence[str] | None = None
) -> Table:
    """Observations of shape ``(m, *shape)``, from one per row or from a single column.

    Columns are matched to ``names`` where the file has a header. Where ``shape`` is not known
    yet, a single row or column is one observation.
    """
    size = math.prod(shape) if shape is not None else None
    try:
        table = read_table(source, names, key="x", size=size)
    except ValueError as missing_column:
        if names is None:
            raise
        # One observation as a column has no such header, but may name its rows.
        table = read_table(source, key="x", size=size)
        if table.values.shape[1:] != (1,) or (table.labels is None and len(table.values) != size):
            raise missing_column from None
    values = table.values
    if size and values.shape == (size, 2) and size != 2 and (np.diff(values[:, 0]) == 1).all():
        values = values[:, 1:]  # a column beside its day or bin number
    column = values.shape[1:] == (1,) and len(values) > 1 and size != 1
    try:
        if column and names and table.labels is not None and table.labels.dtype.kind == "O":
            values = values[find_columns([str(label) for label in table.labels], names)]
        values = as_observations(values, shape)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if column or len(values) != len(table.values):
        return Table(values)
    if table.gaps and len(values) > 1 and table.gaps[0] < len(values):
        warn(f"{source} has empty rows. They are skipped, and get no observation number.")
    return Table(values, table.names, table.labels, table.skipped)


def as_observations(values: np.ndarray, shape: Sequence[int] | None) -> np.ndarray:
    """``values`` as ``(m, *shape)``."""
    given = values.shape
    if shape is None:
        return values.reshape(1, -1) if values.ndim == 1 or given[1:] == (1,) else values
    shape, size = tuple(shape), math.prod(shape)
    as_column = values.size == size == max(given)
    if given == shape or given[1:] in (shape, (size,)) or as_column or size == 1 == values.ndim:
        return values.reshape(-1, *shape)
    hint = " Save one observation per row." if given[0] == size else ""
    raise ValueError(
        f"the observations have shape {given}; expected {shape} like the simulations, or one "
        f"such per row.{hint}"
    )


def read_pairs(
    theta_source: Source,
    x_source: Source,
    theta_columns: Sequence[str] | None = None,
    x_columns: Sequence[str] | None = None,
) -> tuple[Table, Table]:
    """Parameters ``(n, d)`` and data ``(n, *event)``, row for row. One table may hold both."""
    theta = read_table(theta_source, theta_columns, key="theta")
    x = read_table(x_source, x_columns, key="x")
    for table in theta, x:
        table.values = table.values.reshape(-1, 1) if table.values.ndim == 1 else table.values
    width = len(theta_columns) if theta_columns else theta.values.shape[1]
    if theta.values.shape[1:] != (width,):
        wanted = f" for {listed(theta_columns)}" if theta_columns else ""
        raise ValueError(
            f"{theta_source} has shape {theta.values.shape}; expected {width} columns{wanted}, "
            "or a header that names the columns."
        )
    if x_columns and x.names is None:
        raise ValueError(f"{x_source} has no header, so {listed(x_columns)} cannot be picked.")
    if not x_columns:
        _drop_parameters(x, theta, same_file=str(theta_source) == str(x_source))
    if len(x.values) != len(theta.values) == len(x.values) + len(x.gaps):
        # This is how pandas saves a failed simulation.
        x = Table(np.insert(x.values, x.gaps, np.nan, axis=0), x.names, skipped=x.skipped)
    if len(x.values) != len(theta.values):
        hint = "Expected one row in each for every simulation."
        if abs(len(x.values) - len(theta.values)) == 1:
            hint += " A header made of numbers is read as a row: start it with #."
        if x.values.shape[1] == len(theta.values):
            hint = "The second seems to have a simulation per column: transpose it."
        raise ValueError(
            f"{theta_source} has {len(theta.values)} rows, but {x_source} has "
            f"{len(x.values)}. {hint}"
        )
    if _same_rows_in_another_order(theta.labels, x.labels):
        raise ValueError(
            f"{theta_source} and {x_source} label the same rows in another order. "
            "Sort both by that label."
        )
    return theta, x


def _drop_parameters(x: Table, theta: Table, same_file: bool) -> None:
    """Where x's table also has the parameters, the data are its other columns."""
    parameters = set(theta.names or ())
    keep = [j for j, name in enumerate(x.names or ()) if name not in parameters]
    if same_file and not keep and np.array_equal(x.values, theta.values, equal_nan=True):
        raise ValueError(
            "theta and x are the same numbers. Name the parameters' columns in prior or "
            "data.theta_columns, or name an array for each, as in file.npz:theta."
        )
    if x.names and theta.names and 0 < len(keep) < len(x.names):
        shared = [name for name in theta.names if name in x.names]
        ours = theta.values[:, [theta.names.index(name) for name in shared]]
        theirs = x.values[:, [x.names.index(name) for name in shared]]
        if np.array_equal(ours, theirs, equal_nan=True):
            x.values, x.names = x.values[:, keep], [x.names[j] for j in keep]


def _same_rows_in_another_order(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return False
    ours, theirs = first.tolist(), second.tolist()
    return ours != theirs and len(set(ours)) == len(ours) and set(ours) == set(theirs)
