"""Small trial calls, on the first row of theta, that learn how a function must be called."""

from __future__ import annotations

import numpy as np

from .calls import BATCHED_ADVICE, Call, Engine, Outcome, mismatch
from .simulator import Simulator

_TRIES_BEFORE_REFUSING = 3


def choose_device(engine: Engine, theta: np.ndarray, device: str) -> str:
    """``device``, unless the function works only with tensors on the host."""
    if device == "cpu" or not _raised(engine.attempt(Call(0, theta[:1], device))):
        return device
    if not _raised(engine.attempt(Call(0, theta[:1]))):
        return "cpu"
    return device


def check_batched(simulator: Simulator, engine: Engine, theta: np.ndarray, device: str) -> None:
    """Refuse a function of one row, even where a batch happens to run through it.

    Its output has the same length whatever it is given, so it cannot fit two batch sizes.
    Usually this costs one row, and the run's first call is the second size.
    """
    first_call_is_larger = len(theta) > 1 or simulator.batch_size == 1
    for _ in range(_TRIES_BEFORE_REFUSING):  # a flaky simulator must not be refused
        fits, complaint = 0, ""
        for size in (1, 2, 3):
            call = Call(0, theta[:1].repeat(size, axis=0), device)
            outcome = engine.attempt(call)
            if outcome.x is None and not _raised(outcome):
                return  # a crash or a hang says nothing about shapes
            if outcome.x is None:
                complaint = f"{outcome.reason} for theta of shape {call.theta.shape}"
            elif outcome.x.shape[:1] == (size,):
                fits += 1
            elif size > 1 and outcome.x.size:
                raise ValueError(f"The simulator {mismatch(call, outcome.x)}. {BATCHED_ADVICE}")
            if fits == 2 or (fits == size == 1 and first_call_is_larger):
                return
        if engine.attempt(Call(0, theta[0], device)).x is None:
            return  # this row fails in any form
    raise ValueError(f"The simulator {complaint}, but works on a single row. {BATCHED_ADVICE}")


def _raised(outcome: Outcome) -> bool:
    return outcome.reason.startswith(("raised", "not numbers"))
