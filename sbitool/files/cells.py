"""A text table's cells as numbers, in the spellings that programs and people use."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

# Also as pandas should know them, which compares letter case.
MISSING_SPELLINGS = ["nan", "NaN", "-nan", "NA", "N/A", "#N/A", "<NA>", "NULL", "None", "missing"]
_MISSING = {"", "-", "--", "–", "—", "+nan", *(word.lower() for word in MISSING_SPELLINGS)}
_WORDS = {"true": 1.0, "false": 0.0}
_WORDS |= {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}
# Fortran writes D for E, and drops the letter before an exponent of three digits.
_EXPONENT = r"(?:[eEdD](?P<power>[+-]?\d+)|(?<=\d{2})(?P<bare>[+-][123]\d\d))?"
_NUMBER = {
    mark: re.compile(
        rf"(?P<whole>[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{group}'’ \xa0\u202f]\d{{3}})+))"
        rf"(?:[{mark}](?P<part>{digits}))?{_EXPONENT}",
        re.ASCII,
    )
    for mark, group, digits in ((".", ",", r"\d*"), (",", ".", r"\d+"))
}
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}|\d{4}-\d\d$|\d\d?:\d\d|\d\d? \w+ \d{4}")
_DECORATED = re.compile(r"[-+−(\[<>~$€£\s]*[.,]?\d[\d.,;\seEdD+-]*(\s*\D{0,12})|\*{3,}")
UNIT = re.compile(r"[\[(].*[\])]|[-=]*")  # or a rule under the header


@dataclass
class Row:
    line: int  # counted from 1
    cells: list[str]
    comment: bool
    indented: bool


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def number(cell: str, decimal: str) -> float | None:
    """The value of ``cell``, NaN where it says "missing", and None where it is no number."""
    word = cell.lower().replace("−", "-")
    if word in _MISSING:
        return float("nan")
    if word in _WORDS:
        return _WORDS[word]
    match = _NUMBER[decimal].fullmatch(word)
    if not match or (match["bare"] and not match["part"]):
        return None
    whole, part = re.sub(r"[^\d+-]", "", match["whole"]), match["part"] or ""
    if not (whole.lstrip("+-") or part):
        return None
    return float(f"{whole}.{part}e{match['power'] or match['bare'] or 0}")


def is_number(cell: str) -> bool:
    """Whether ``cell`` is a number with either decimal mark."""
    return not is_missing(cell) and any(number(cell, mark) is not None for mark in ".,")


def looks_numeric(cell: str) -> bool:
    """Whether ``cell`` is meant as a number, even if it is none: ``12%`` or ``1.5 kg``."""
    if len(cell) > 100:
        return is_number(cell)
    return is_number(cell) or bool(_DECORATED.fullmatch(cell) and not _DATE_OR_TIME.match(cell))


def decimal_mark(cells: Iterable[str], separator: str) -> str:
    """The decimal mark that ``cells`` use. ``1,234`` alone does not tell."""
    votes, either = {".": 0, ",": 0}, {}
    for cell in cells:
        fits = [mark for mark in ".," if number(cell, mark) is not None]
        if len(fits) == 1:
            votes[fits[0]] += 1
        elif fits:
            either.update({mark: cell for mark in ".," if mark in cell})
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    if "," not in either:
        return "."
    if separator == ";" and "." not in either:
        return ","
    raise ValueError(
        f"the comma in {either[',']!r} may be a decimal comma or a thousands separator. "
        "Save the numbers with decimal points and no thousands separators."
    )
