"""The numbers in a file of any format. Imports torch only to read a ``.pt`` file."""

import re
from collections.abc import Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .._messages import listed
from .arrays import OPENERS, Content, Contents, check_size
from .atomic import Source
from .table import Column, Table, did_you_mean, find_columns, fold, select
from .text import read_text

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".tab", ".out")


def split_source(source: Source) -> tuple[Path, str | None]:
    """``file.npz:key`` as the file and the key."""
    match = re.fullmatch(r"(.*?\.\w+):(?![\\])(.+)", str(source))
    if match and not Path(source).is_file():
        return Path(match[1]), match[2]
    return Path(source), None


def check_file(path: Path) -> None:
    """Raise an error, with the nearest name in its folder, unless ``path`` is a file."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; expected a file.")
    if not path.is_file():
        hint = did_you_mean(path.name, [other.name for other in path.parent.glob("*")])
        raise ValueError(f"the file {path} does not exist.{hint}")


def read_table(
    source: Source,
    columns: Sequence[str] | None = None,
    *,
    key: str | None = None,
    size: int | None = None,
    label: str | None = None,
) -> Table:
    """The numbers in a file. Every fault is a ``ValueError`` that names the file.

    Args:
        source: A path; ``path:key`` for one array among several; ``path:a,b`` for text columns.
        columns: The columns to pick, where the file names its columns.
        key: The array to take if the file has several and ``source`` names none.
        size: The number of values expected in a row, which settles some ambiguous text files.
        label: A column that stays text, so that ``007`` does not become 7.
    """
    path, named_key = split_source(source)
    check_file(path)
    suffix, wanted = path.suffix.lower(), columns or ()
    try:
        content: Content = path
        if suffix in OPENERS:
            with contextmanager(OPENERS[suffix])(path) as contents:
                content = _choose(contents, named_key, key, wanted)
        elif suffix not in TEXT_SUFFIXES:
            known = listed([*TEXT_SUFFIXES, *OPENERS], most=20)
            raise ValueError(f"its extension is not one of {known}. Save it in one of those forms.")
        elif named_key:
            wanted = [name.strip() for name in named_key.split(",")]
        if isinstance(content, Path | bytes):
            check_size([path.stat().st_size], 1)
            return read_text(content, wanted, size or len(wanted) or None, label)
        return select(content, wanted) if isinstance(content, list) else _as_table(content, wanted)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except ImportError as error:
        raise ValueError(f"{path}: pip install 'sbitool[formats]' to read it ({error}).") from None
    except Exception as error:  # each library reports a damaged file with types of its own
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise ValueError(f"{path}: it cannot be read as a {suffix} file ({cause}).") from None


def _choose(
    contents: Contents, named: str | None, usual: str | None, wanted: Sequence[str]
) -> Content:
    keys = [key for key in contents if key]
    if named is not None:
        if named.strip("/") not in keys:
            hint = did_you_mean(named, keys)
            raise ValueError(f"there is no array {named!r} among [{listed(keys)}].{hint}")
        return contents[named.strip("/")]()
    if "" in contents or len(keys) == 1:
        return contents["" if "" in contents else keys[0]]()
    if wanted and {*map(fold, wanted)} <= {*map(fold, keys)}:
        parts: dict[str, Any] = {keys[j]: contents[keys[j]]() for j in find_columns(keys, wanted)}
        lists = (p if isinstance(p, list) else [Column(k, np.ravel(p))] for k, p in parts.items())
        return [*{column.name: column for columns in lists for column in columns}.values()]
    if usual in keys:
        return contents[usual]()
    if not keys:
        raise ValueError("it holds no array.")
    raise ValueError(f"it holds the arrays {listed(keys)}. Name one, as in file:{keys[0]}.")


def _as_table(array: np.ndarray, wanted: Sequence[str]) -> Table:
    array = np.atleast_1d(array)
    if array.size == 0:
        raise ValueError(f"it holds an empty array, of shape {array.shape}.")
    if array.dtype.names:
        return select([Column(name, array[name]) for name in array.dtype.names], wanted)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds values of type {array.dtype}; expected real numbers.")
    return Table(array)
