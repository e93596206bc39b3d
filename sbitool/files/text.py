"""Tables in text files, as people and their programs save them."""

from __future__ import annotations

import codecs
import csv
import io
import mmap
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .cells import MISSING_SPELLINGS, Row, is_missing, looks_numeric, number
from .layout import Layout, find_layout, split_rows
from .table import INDEX_NAME, Table, find_columns

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Larger files go to pandas first, and cell by cell only if it meets anything irregular.
FAST_ABOVE_BYTES = 200_000
_BARE_SEPARATORS = re.compile(rb'[\r\n][\t;|,"][\t;|," ]*(?=[\r\n]|$)')
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)


def read_text(path: Path, wanted: Sequence[str] | None, size: int | None) -> Table:
    """The ``wanted`` columns, or all that hold numbers. A file with no header gives all."""
    large = path.stat().st_size > FAST_ABOVE_BYTES
    try:
        with _opened(path, in_place=large) as (data, lines):
            layout = find_layout(lines, wanted, size)
            named = layout.header and not all(name.isdigit() or not name for name in layout.header)
            picked = find_columns(layout.header or [], wanted) if wanted and named else None
            fast = _read_regular(path, data, layout, picked) if large else None
            columns, gaps = fast or _read_cell_by_cell(as_utf8(data[:]), layout, picked)
    except csv.Error as error:
        raise ValueError(
            f"a quotation mark is not closed, or a cell is too long ({error})."
        ) from None
    return _assemble(columns, layout, picked, gaps, size)


def as_utf8(data: bytes) -> bytes:
    """Text saved as UTF-8, UTF-16, UTF-32 or Windows-1252, with no byte-order mark."""
    encoding = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
    if encoding is None and data[:200].count(0) > len(data[:200]) // 3:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    if encoding:
        data = data.decode(encoding, errors="replace").encode()
    if b"\0" in data or data.startswith(b"PK\3\4"):
        raise ValueError("it holds zero bytes, so it is not a text file. Save it as plain text.")
    if not data.isascii():
        try:
            data = data.decode().replace("\ufeff", "").encode()
        except UnicodeDecodeError:
            data = data.decode("cp1252", errors="replace").encode()
    return data


@contextmanager
def _opened(path: Path, in_place: bool) -> Iterator[tuple[bytes | mmap.mmap, Iterable[str]]]:
    """The file as UTF-8 bytes and as lines. One that is UTF-8 already need not be copied."""
    with path.open("rb") as file:
        head = file.read(2**16).removeprefix(codecs.BOM_UTF8).rpartition(b"\n")[0]
        if in_place and head and b"\0" not in head and as_utf8(head) == head:
            with (
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
                path.open(encoding="utf-8-sig", errors="replace") as lines,
            ):
                yield mapped, lines
            return
    data = as_utf8(path.read_bytes())
    yield data, _lines(data)


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")


def _read_regular(
    path: Path, data: bytes | mmap.mmap, layout: Layout, picked: list[int] | None
) -> tuple[list[Any], list[int]] | None:
    """The columns as pandas reads them, or None if it may have misread any."""
    import pandas as pd

    spaced = layout.separator == " "
    top = re.compile(rb"(?:[^\r\n]*(?:\r\n|\r|\n)){%d}" % (layout.first_line - 1)).match(data)
    start = top.end() if top else 0
    if data.find(b"\0") >= 0:
        return None
    # pandas reads a path on several threads, but counts lines its own way after a stray quote.
    countable = not any(line.count(b'"') % 2 for line in data[:start].splitlines())
    by_path = isinstance(data, mmap.mmap) and countable
    options: dict[str, Any] = {"skiprows": layout.first_line - 1} if by_path else {}
    if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1):
        options["float_precision"] = "round_trip"  # the older default drops digits
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                path if by_path else io.BytesIO(data[start:]),
                sep=r"\s+" if spaced else layout.separator,
                decimal=layout.decimal,
                header=None,
                skipinitialspace=b" " in data[start : start + 2**16],
                keep_default_na=False,
                na_values=MISSING_SPELLINGS + ([] if spaced else [""]),
                **options,
            )
    except ValueError:
        return None
    if frame.shape[1] != len(layout.numeric):
        return None
    # Text stays in pandas' own form: a million Python strings would take longer than the rest.
    columns = [frame[j].array if frame[j].dtype.kind == "O" else frame[j].to_numpy() for j in frame]
    needed = picked or [j for j, numeric in enumerate(layout.numeric) if numeric]
    if any(columns[j].dtype.kind not in "biuf" for j in needed):
        return None
    # pandas pads a short row without a word, so count the separators.
    last = frame.iloc[:, -1]
    if spaced and last.dtype.kind == "O" and (last == "").any():
        return None
    if any(_SUMMARY.fullmatch(str(column[-1])) for column in columns):
        return None
    if spaced or not last.isna().any():
        return columns, []
    if _count(data, layout.separator, start) != frame.size - len(frame):
        return None
    blank = frame.isna().to_numpy().all(axis=1)
    empty = np.flatnonzero(blank)
    bare = len(_BARE_SEPARATORS.findall(data, max(start - 1, 0))) if len(empty) else 0
    if not bare:
        return columns, []
    gaps = (empty - np.arange(len(empty))).tolist()
    return ([column[~blank] for column in columns], gaps) if bare == len(gaps) else None


def _count(data: bytes | mmap.mmap, character: str, start: int) -> int:
    step = 2**18
    blocks = (np.frombuffer(data[i : i + step], np.uint8) for i in range(start, len(data), step))
    return sum(int(np.count_nonzero(block == ord(character))) for block in blocks)


def _read_cell_by_cell(
    data: bytes, layout: Layout, picked: list[int] | None
) -> tuple[list[Any], list[int]]:
    rows, gaps = _body(data, layout)
    columns = []
    for j, numeric in enumerate(layout.numeric):
        cells = [row.cells[j] for row in rows]
        values = [_quick_number(cell, layout.decimal) for cell in cells]
        if None not in values:
            columns.append(np.array(values))
        elif j in picked if picked else numeric:
            row = rows[values.index(None)]
            name = repr(layout.header[j]) if layout.header else j + 1
            mark = "comma" if layout.decimal == "," else "point"
            raise ValueError(
                f"line {row.line} has {row.cells[j][:50]!r} in column {name}; expected a plain "
                f"number with a decimal {mark}, or nan. Correct it, or leave that column out."
            )
        else:
            columns.append(np.array(cells, dtype=object))
    return columns, gaps


def _quick_number(cell: str, decimal: str) -> float | None:
    if decimal == "." and "_" not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    return number(cell, decimal)


def _body(data: bytes, layout: Layout) -> tuple[list[Row], list[int]]:
    """The rows of numbers, all of one width, and where rows of bare separators stood."""
    width = len(layout.numeric)
    rows: list[Row] = []
    gaps = []
    for row in split_rows(_lines(data), layout.separator):
        if row.line < layout.first_line or row.comment or row.cells == layout.header:
            continue
        if any(row.cells):
            rows.append(row)
        else:
            gaps.append(len(rows))
    while width > 1 and len(rows) > 1 and _is_footnote(rows[-1], layout):
        rows.pop()
    for row in rows:
        if len(row.cells) < width and not any(layout.numeric[len(row.cells) :]):
            row.cells += [""] * (width - len(row.cells))
        if len(row.cells) < width or any(row.cells[width:]):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values; expected {width}, like the other "
                "rows. Complete or remove that line, and write nan for a missing value."
            )
    if len(rows) > 1 and any(map(_SUMMARY.fullmatch, rows[-1].cells[:1])):
        raise ValueError(
            f"line {rows[-1].line} ({rows[-1].cells[0]!r}) sums up the other rows. Remove it."
        )
    return rows, gaps


def _is_footnote(row: Row, layout: Layout) -> bool:
    filled = [cell for cell in row.cells if cell]
    words = layout.separator == " " and len(filled) != len(layout.numeric)
    alone = len(filled) == 1 and " " in filled[0] or len(row.cells) == 1
    numbers = sum(looks_numeric(cell) or is_missing(cell) for cell in filled)
    return (words or alone) and 2 * numbers < len(filled)


def _assemble(
    columns: list[Any], layout: Layout, picked: list[int] | None, gaps: list[int], size: int | None
) -> Table:
    header = layout.header
    index, text = [], []
    numbers: list[int] = []
    for j, column in enumerate(columns):
        if column.dtype.kind == "O":
            text.append(j)
        elif header and not numbers and j not in (picked or ()) and _is_index(header[j], column):
            index.append(j)
        elif layout.numeric[j] or not np.isnan(column).all():
            numbers.append(j)
        elif not header and j < len(columns) - 1 and j > 0:
            numbers.append(j)  # with no names to go by, an empty column must keep its place
        elif header and header[j]:
            text.append(j)
    if not (picked or index) and size != len(numbers) > 1 and _counts_rows(columns[numbers[0]]):
        index.append(numbers.pop(0))
    kept = picked or numbers
    if not kept:
        raise ValueError("it holds no column of numbers.")
    # NumPy would ask for huge pages, which can take longer to get than the file takes to parse.
    values = np.frombuffer(bytearray(8 * len(kept) * len(columns[0]))).reshape(len(kept), -1).T
    for position, j in enumerate(kept):
        values[:, position] = columns[j]
    labels = next((columns[j] for j in text + index if j <= min(numbers, default=0)), None)
    names = [header[j] for j in kept] if header else None
    if names and all(name == str(j) for j, name in enumerate(names)):
        names = None
    skipped = [header[j] if header else f"column {j + 1}" for j in text if j not in kept]
    return Table(values, names, labels, [name for name in skipped if name], gaps)


def _counts_rows(column: np.ndarray) -> bool:
    return len(column) >= 10 and column[0] in (0, 1) and bool((np.diff(column) == 1).all())


def _is_index(name: str, column: np.ndarray) -> bool:
    return bool(INDEX_NAME.fullmatch(name)) and bool((column == np.round(column)).all())
