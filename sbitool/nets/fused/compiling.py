"""Compiles the CPU kernels with Numba, and keeps them on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys

_FOLDER = Path(__file__).parent
_SOURCES = [
    *(_FOLDER / f"{name}.py" for name in ("adam", "bijections", "compiling", "dense")),
    *(_FOLDER / f"{name}.py" for name in ("layout", "passes", "products", "simd", "spline")),
    *(_FOLDER.parent / f"{name}.py" for name in ("bijections", "program")),
]


class _Cache(FunctionCache):
    """Numba's own cache watches only a kernel's file, and raises where it could compile again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
        self._cache_file = IndexDataCacheFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba would first import its whole compiler, which a finished kernel does not need.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:
            # The index is written first, and would now point at an older kernel's code.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", **options)  # type: ignore[call-overload]


def kernel(function: Callable[..., Any]) -> CFunc:
    """Compile a C function of an array of integers, which ``threads.Call`` can run."""
    signature = (types.CPointer(types.int64),), types.int64
    compiled: Any = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
    with suppress(RuntimeError, OSError):  # no folder can be written to
        compiled._cache = _Cache(function)
    compiled.compile()
    return compiled
