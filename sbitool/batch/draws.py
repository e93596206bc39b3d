"""Posterior draws for one observation or thousands, and the estimates made from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

import sbitool

from .._parts import named
from ..files.atomic import write_atomically
from ..files.reading import check_file, split_source
from ..files.writing import draws_as_csv
from .inputs import Files
from .plain_yaml import parse_yaml
from .rows import Rows

_MOST_VALUES_AT_ONCE = 50_000_000
_PERCENTILES = (2.5, 5, 50, 95, 97.5)


def draw(
    posterior: Any, observed: Rows | None, count: int, seed: int | None
) -> Iterator[np.ndarray]:
    """``(count, d)`` draws for each observation, or for the default one, in bounded memory."""
    if observed is None or len(observed) == 1:
        given = observed.given() if observed else {}
        yield posterior.sample((count,), seed=seed, **given).cpu().numpy()
        return
    step = max(1, _MOST_VALUES_AT_ONCE // (count * len(posterior.names)))
    for start in range(0, len(observed), step):
        rows, block_seed = observed[start : start + step], None if seed is None else seed + start
        block = posterior.sample_batched((count,), seed=block_seed, **rows.given())
        yield from block.cpu().numpy().swapaxes(0, 1)


def estimate(names: Sequence[str], draws: np.ndarray) -> dict[str, dict[str, float]]:
    """By name: the mean, sd and percentiles of ``(n, d)`` draws, as in ``posterior.summary``."""
    draws = draws.astype(np.float64)
    table = np.vstack([draws.mean(0), draws.std(0), np.percentile(draws, _PERCENTILES, axis=0)])
    keys = ["mean", "sd", *(f"{percent}%" for percent in _PERCENTILES)]
    return {
        name: dict(zip(keys, column, strict=True))
        for name, column in zip(names, table.T.tolist(), strict=True)
    }


def write_samples(
    path: Path, posterior: Any, blocks: Iterable[np.ndarray], numbered: bool
) -> list[dict[str, dict[str, float]]]:
    """Write each observation's draws as they come, and return their estimates."""
    import torch

    estimates = []

    def estimated() -> Iterator[np.ndarray]:
        for draws in blocks:
            around_any_circle = posterior.prior.unwrap(torch.from_numpy(draws)).numpy()
            estimates.append(estimate(posterior.names, around_any_circle))
            yield draws

    # The text for thousands of observations need not fit in memory.
    write_atomically(path, draws_as_csv(posterior.names, estimated(), numbered))
    return estimates


def sample_as_csv(
    path: Path, source: str | None, count: int, seed: int | None, context: str | None = None
) -> Iterator[str]:
    """Draws from the posterior file ``path``, for the observations in ``source`` or its own."""
    path = path / "posterior.safetensors" if path.is_dir() else path
    check_file(path)
    x, known = map(_as_in_a_config, (source, context))
    posterior, observed = sbitool.load(path), None
    if count * len(posterior.names) > 20 * _MOST_VALUES_AT_ONCE:
        raise ValueError(f"-n {count} is more than one call can hold. Draw with several seeds.")
    if x is not None:
        forms = posterior.estimator.reader.layout
        if forms.context and known is None:
            raise ValueError(f"{path} was trained with a context. Give one with --context FILE.")
        observed = Files().observations(x, known, forms, gaps=True)
    elif known is not None:
        raise ValueError("--context belongs to an observation. Give that with --observed FILE.")
    elif posterior.observed is None:
        raise ValueError(f"{path} has no observation of its own. Give one with --observed FILE.")
    blocks = draw(posterior, observed, count, seed)
    first = next(blocks)  # so that a refusal comes before any output
    return draws_as_csv(posterior.names, chain([first], blocks), len(observed or ()) > 1)


def _as_in_a_config(text: str | None) -> Any:
    """A file, or YAML such as ``{image: a.npy, flux: [1.5]}``."""
    given = parse_yaml(text) if text and text[0] + text[-1] in ("[]", "{}") else text
    for source in named(given or None, "The option").values():
        if isinstance(source, str):
            check_file(split_source(source)[0])
    return given or None
