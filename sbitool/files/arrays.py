"""Arrays in NumPy, torch, HDF5 and Parquet files. Nothing is unpickled but plain tensors."""

from __future__ import annotations

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import numpy as np

from .table import INDEX_NAME

MAX_ARRAY_BYTES = 16 * 2**30
# A file's arrays by key, each read only when it is called. A file of one array has the key "".
Arrays = dict[str, Callable[[], np.ndarray]]


def check_size(shape: Sequence[int], itemsize: int, stored: int | None = None) -> None:
    """Refuse an array by its header, before any memory is set aside for it."""
    import psutil

    # An axis of length zero must not hide the others.
    claimed = math.prod(max(size, 1) for size in shape) * max(itemsize, 1)
    limit = min(MAX_ARRAY_BYTES, psutil.virtual_memory().total)
    if claimed > limit:
        raise ValueError(
            f"it claims an array of shape {tuple(shape)}, which is {claimed / 2**30:,.1f} GiB; the "
            f"limit is {limit / 2**30:.1f} GiB. Train on data of that size from a store."
        )
    if stored is not None and math.prod(shape) * itemsize > stored:
        raise ValueError(
            f"it claims an array of shape {tuple(shape)}, which is {claimed:,} bytes, but holds "
            f"{stored:,}. The file is cut short or damaged: copy or write it again."
        )


def as_records(columns: dict[str, np.ndarray]) -> np.ndarray:
    """One structured array from an array per column."""
    dtype = [(name, column.dtype) for name, column in columns.items()]
    return np.rec.fromarrays([column.ravel() for column in columns.values()], dtype=dtype)


def _extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ValueError(f"reading it needs {module}: pip install 'sbitool[formats]'.") from None


def _read_npy(opened: Callable[[], IO[bytes]], stored: int) -> np.ndarray:
    npy = np.lib.format
    with opened() as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise ValueError(
                "it holds pickled Python objects, which are never loaded. "
                "Save a plain array of numbers: np.save(path, np.asarray(rows, dtype=float))."
            )
        check_size(shape, dtype.itemsize, stored - file.tell())
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


@contextmanager
def open_npy(path: Path) -> Iterator[Arrays]:
    yield {"": partial(_read_npy, lambda: path.open("rb"), path.stat().st_size)}


@contextmanager
def open_npz(path: Path) -> Iterator[Arrays]:
    with zipfile.ZipFile(path) as archive:
        yield {
            member.filename.removesuffix(".npy"): partial(
                _read_npy, partial(archive.open, member), member.file_size
            )
            for member in archive.infolist()
        }


@contextmanager
def open_torch(path: Path) -> Iterator[Arrays]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_size([sum(member.file_size for member in archive.infolist())], 1)
    import torch

    def read(tensors: Any) -> np.ndarray:
        rows = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        check_size([len(rows), *rows[0].shape], rows[0].element_size())
        tensor = (torch.stack(rows) if rows is tensors else tensors).detach().to_dense()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    try:
        pending = [("", torch.load(path, map_location="cpu", weights_only=True))]
    except pickle.UnpicklingError:
        raise ValueError(
            "it is damaged, or holds pickled objects besides tensors, which are never loaded. "
            "Save tensors alone: torch.save({'theta': theta, 'x': x}, path)."
        ) from None
    arrays: Arrays = {}
    for _ in range(10_000):  # containers can hold themselves
        if not pending:
            break
        key, value = pending.pop(0)
        listing = isinstance(value, list | tuple)
        rows = listing and len(value) >= 10 and all(torch.is_tensor(row) for row in value)
        if torch.is_tensor(value) or rows:
            arrays[key] = partial(read, value)
        elif listing or isinstance(value, Mapping):
            items = list(enumerate(value) if listing else value.items())[:1000]
            pending += [(f"{key}/{name}".lstrip("/"), item) for name, item in items]
    yield arrays


@contextmanager
def open_hdf5(path: Path) -> Iterator[Arrays]:
    h5py = _extra("h5py")

    def read(dataset: Any) -> np.ndarray:
        check_size(dataset.shape or (), dataset.dtype.itemsize)
        if dataset.external:
            raise ValueError("the array is kept in other files. Save it into this one.")
        if dataset.chunks:
            counts = (-(-n // step) for n, step in zip(dataset.shape, dataset.chunks, strict=True))
            whole = dataset.id.get_num_chunks() >= math.prod(counts)
        else:
            whole = dataset.is_virtual or dataset.id.get_storage_size() >= dataset.nbytes
        if not whole:
            raise ValueError(
                f"it claims an array of shape {dataset.shape}, but part of that was never "
                "written and would be read as zeros. Save only the finished rows."
            )
        return np.asarray(dataset[()])

    arrays: Arrays = {}

    def visit(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[key] = partial(read, item)

    with h5py.File(path, "r") as file:
        file.visititems(visit)
        yield arrays


@contextmanager
def open_parquet(path: Path) -> Iterator[Arrays]:
    """The key ``""`` is the table of plain columns; each column is also an array of its own."""
    parquet, types = _extra("pyarrow.parquet"), _extra("pyarrow.types")

    def column(name: str) -> np.ndarray:
        values = file.read([name])[name]
        if types.is_decimal(values.type) or (types.is_boolean(values.type) and values.null_count):
            values = values.cast("float64")
        return np.array(values.to_pylist()) if types.is_nested(values.type) else values.to_numpy()

    def table() -> np.ndarray:
        return as_records({name: column(name) for name in plain})

    with parquet.ParquetFile(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
        check_size([metadata.num_rows, metadata.num_columns], 8)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_size([sum(g.column(j).num_values for g in groups for j in range(g.num_columns))], 8)
        plain = [
            field.name
            for field in schema
            if not types.is_nested(field.type)
            and not field.name.startswith("__index_level_")
            and not (INDEX_NAME.fullmatch(field.name) and types.is_integer(field.type))
        ]
        arrays: Arrays = {name: partial(column, name) for name in schema.names}
        yield arrays | ({"": table} if plain else {})


OPENERS = {
    ".npy": open_npy,
    ".npz": open_npz,
    ".pt": open_torch,
    ".pth": open_torch,
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
    ".hdf": open_hdf5,
    ".parquet": open_parquet,
    ".pq": open_parquet,
}
