"""Tables in text files. pandas parses them, after a pass that tidies what it would misread."""

import csv
import io
import mmap
import re
import warnings
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from charset_normalizer import from_bytes

from .cells import MISSING_SPELLINGS, is_missing, looks_numeric, respelled
from .layout import Layout, Row, find_layout, split_rows
from .table import COUNTS_ROWS, EMPTY, LABELS, Column, Table, find_columns, pick, select

# Larger files go to pandas as they are, and are tidied only if it meets anything irregular.
FAST_ABOVE_BYTES = 200_000
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "latin_1", "utf_16_le", "utf_16_be"]
_BARE_SEPARATORS = re.compile(rb'[\r\n][\t;|,"][\t;|," ]*(?=[\r\n]|$)')
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)
Parsed = tuple[Any, list[int]]  # a DataFrame, and the rows before which bare separators stood


def decode(data: bytes) -> str:
    """The text in the first encoding that fits. Numbers are no prose, so looks must not decide."""
    fits = from_bytes(data, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
    for text in map(str, sorted(fits, key=lambda fit: _ENCODINGS.index(fit.encoding))):
        if "\0" not in text and re.search(r"[ -~\n]|^$", text):
            return text.replace("\ufeff", "")
    raise ValueError("it holds zero bytes, so it is not a text file. Save it as plain text.")


def read_text(
    source: Path | bytes, wanted: Sequence[str], size: int | None, label: str | None = None
) -> Table:
    """The ``wanted`` columns, or all that hold numbers. The column ``label`` stays text."""
    source, data = _as_utf8(source)
    layout = find_layout(data[: 2**25], wanted, size)
    needed, header = (picked := pick(layout.header, wanted)) or layout.numeric, layout.header
    regular = len(data) > FAST_ABOVE_BYTES and not label and _as_it_is(source, data, layout, needed)
    frame, gaps = regular or _tidied(decode(data[:]), layout, needed, label)
    columns = [Column(name, frame[j]) for j, name in enumerate(header)]
    for j, column in enumerate(columns):
        # With no names to go by, an empty column among the others must keep its place.
        inner = not any(header) and 0 < j < len(columns) - 1
        if not (column.unfit or inner or j in layout.numeric) and frame[j].isna().all():
            column.unfit = EMPTY
    count = len(numbers := [column for column in columns if not column.unfit])
    while any(header) and numbers and numbers[0].is_index():
        numbers.pop(0).unfit = LABELS
    if not picked and size != len(numbers) == count > 1 and numbers[0].counts_rows():
        numbers[0].unfit = COUNTS_ROWS
    return select(columns, wanted, gaps)


def _as_utf8(source: Path | bytes) -> tuple[Any, bytes | mmap.mmap]:
    """What pandas reads, and its bytes. A copy of a large file costs as much as parsing it."""
    if isinstance(source, Path) and source.stat().st_size > FAST_ABOVE_BYTES:
        with source.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        head = data[: data.rfind(b"\n", 0, 2**16) + 1]
        if head and data.find(b"\0") < 0 and decode(head).encode() in head:
            return source, data
    text = decode(source.read_bytes() if isinstance(source, Path) else source)
    return io.BytesIO(plain := re.sub("\r\n?", "\n", text).encode()), plain


def _parse(source: Any, **options: Any) -> Any:
    import pandas as pd

    if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1):
        options["float_precision"] = "round_trip"  # the older default drops digits
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        return pd.read_csv(source, header=None, keep_default_na=False, **options)


def _as_it_is(source: Any, data: Any, layout: Layout, needed: list[int]) -> Parsed | None:
    """None if pandas may have misread any row."""
    spaced, skipped = layout.separator == " ", layout.first_line - 1
    # pandas would skip too many lines if one of them left a quotation mark open.
    if not (top := re.match(rb'(?:(?:[^"\r\n]|"[^"\r\n]*")*+\r?\n){%d}' % skipped, data)):
        return None
    start, missing = top.end(), MISSING_SPELLINGS + ([] if spaced else [""])
    options = dict[str, Any](sep=r"\s+" if spaced else layout.separator, decimal=layout.decimal)
    options["skipinitialspace"] = b" " in data[start : start + 2**16]
    try:
        frame = _parse(source, **options, skiprows=skipped, na_values=missing)
    except ValueError:
        return None
    if frame.shape[1] != len(layout.header) or any(frame[j].dtype.kind == "O" for j in needed):
        return None
    first, last = frame[0], frame.iloc[:, -1]
    remarks = first.dtype.kind == "O" and first.astype(str).str.startswith("#").any()
    if remarks or _SUMMARY.fullmatch(str(first.iloc[-1])) or (last == "").any():
        return None
    if spaced or not last.isna().any():
        return frame, []
    # pandas pads a short row without a word, so count the separators.
    blocks = (np.frombuffer(data[i : i + 2**18], np.uint8) for i in range(start, len(data), 2**18))
    separators = sum(np.count_nonzero(block == ord(layout.separator)) for block in blocks)
    empty = np.flatnonzero(frame.isna().to_numpy().all(axis=1))
    bare = len(_BARE_SEPARATORS.findall(data, max(start - 1, 0))) if len(empty) else 0
    if separators != frame.size - len(frame) or bare not in (0, len(empty)):
        return None
    return (frame.drop(empty), (empty - np.arange(bare)).tolist()) if bare else (frame, [])


def _tidied(text: str, layout: Layout, needed: list[int], label: str | None) -> Parsed:
    """From the rows of numbers alone, all of one width and with each number spelled plainly."""
    header, width, rows, gaps = layout.header, len(layout.header), list[Row](), []
    for row in split_rows(io.StringIO(text, newline=None), layout.separator):
        if row.line >= layout.first_line and not row.comment:
            if not any(row.cells):
                gaps.append(len(rows))
            elif row.cells != header:
                rows.append(row)
    while width > 1 and len(rows) > 1 and _is_footnote(rows[-1].cells, layout):
        rows.pop()
    for row in rows:
        if len(row.cells) <= max(layout.numeric, default=0) or any(row.cells[width:]):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values; expected {width}, like the other "
                "rows. Complete or remove that line, and write nan for a missing value."
            )
    if len(rows) > 1 and _SUMMARY.fullmatch(word := rows[-1].cells[0]):
        raise ValueError(f"line {rows[-1].line} ({word!r}) sums up the other rows. Remove it.")
    columns = list[Any](zip_longest(*(row.cells for row in rows), fillvalue=""))[:width]
    mark = layout.decimal
    kinds: dict[int, type] = dict.fromkeys(find_columns(header, [label] if label else []), str)
    for j in sorted({*range(width)} - {*kinds}):
        plain = [respelled(cell, mark) for cell in columns[j]]
        if None in plain and j in needed:
            row = rows[plain.index(None)]
            raise ValueError(
                f"line {row.line} has {row.cells[j][:50]!r} in column {header[j] or j + 1!r}; "
                f"expected a plain number with a decimal {'point' if mark == '.' else 'comma'}, "
                "or nan. Correct it, or leave that column out."
            )
        kinds[j], columns[j] = (str, columns[j]) if None in plain else (float, plain)
    csv.writer(tidied := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(zip(*columns, strict=True))
    missing = {j: ["nan"] for j in kinds if kinds[j] is float}
    return _parse(io.StringIO(tidied.getvalue()), dtype=kinds, na_values=missing), gaps


def _is_footnote(cells: list[str], layout: Layout) -> bool:
    filled = [cell for cell in cells if cell]
    words = layout.separator == " " and len(filled) != len(layout.header)
    alone = len(filled) == 1 and " " in filled[0] or len(cells) == 1
    numbers = sum(looks_numeric(cell) or is_missing(cell) for cell in filled)
    return (words or alone) and 2 * numbers < len(filled)
