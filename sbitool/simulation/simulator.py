"""A Python function as a simulator."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from .._messages import check_choice, check_count
from .seeding import CallSeed


class Failure(Exception):
    """A failed call, with its reason already worded as ``"cause: details"``."""


class Simulator:
    """A function from parameters to data, and how to call it.

    Args:
        function: Maps theta of shape ``(n, d)`` to x of shape ``(n, *event)``. If it has a
            parameter named ``rng``, it gets a ``numpy.random.Generator``.
        batched: With ``False``, the function maps one row ``(d,)`` to ``event``.
        arrays: ``"torch"`` hands it tensors, and ``"numpy"`` float64 arrays.
        batch_size: Rows per batched call. By default calls grow from 10 rows to 1,000.
        timeout: Seconds per call. The calls then run in a subprocess, even on one worker.
        retries: How often a failed call is tried again, with the same seed.
    """

    needs_torch = True

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        batched: bool = True,
        arrays: str = "torch",
        batch_size: int | None = None,
        timeout: float | None = None,
        retries: int = 0,
    ) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"The simulator is {function!r:.100}; expected a plain function of theta. "
                "For an outside program, use CommandSimulator."
            )
        if not isinstance(batched, bool | np.bool_):
            raise TypeError(f"batched is {batched!r}; expected True or False.")
        if timeout is not None:
            if not isinstance(timeout, Real) or isinstance(timeout, bool):
                raise TypeError(f"timeout is {timeout!r}; expected seconds, or None.")
            if not 0 < timeout < math.inf:
                raise ValueError(f"timeout is {timeout!r}; expected seconds above 0, or None.")
        self.function = function
        self.batched = bool(batched)
        self.arrays = check_choice("arrays", arrays, ("torch", "numpy"))
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.timeout = None if timeout is None else float(timeout)
        self.retries = check_count("retries", retries, least=0)
        self.takes_rng = _takes_rng(function)

    @property
    def kill_after(self) -> float | None:
        """Seconds after which the process that runs a call is killed."""
        return self.timeout

    def bind(self, names: Sequence[str]) -> Simulator:
        """This simulator, ready for one run over parameters with these names."""
        return self

    def call(self, theta: np.ndarray, seed: CallSeed, device: str) -> np.ndarray:
        """The function's output, on the host. It shares no memory with the function."""
        import torch

        from .._tensors import as_tensor, to_device

        given: Any = theta.astype(np.float64 if self.arrays == "numpy" else theta.dtype)
        if self.arrays == "torch":
            given = torch.from_numpy(given)
            given = given if device == "cpu" else to_device(given, torch.device(device))
        output = self.function(given, rng=seed.rng()) if self.takes_rng else self.function(given)
        try:
            return as_tensor(output, "the output").detach().cpu().numpy().copy()
        except (TypeError, ValueError) as error:
            raise Failure(f"not numbers: {error}") from None


def as_simulator(simulator: Any) -> Simulator:
    """A bare function means ``Simulator(function)``."""
    return simulator if isinstance(simulator, Simulator) else Simulator(simulator)


def _takes_rng(function: Callable[..., Any]) -> bool:
    try:
        # A torch module's own signature is (*args, **kwargs).
        return "rng" in inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # compiled functions may have no signature
        return False
