"""Uses every core in such a way that no result depends on their number.

Torch cuts a sum into as many pieces as it has threads, and a fit magnifies that rounding. So fits
hold torch to ``one_thread``, cut their work by its size alone, and run that ``side_by_side``.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Held(threading.local):
    threads = 0  # torch's, while ``one_thread`` holds
    is_task = False


_held = _Held()


def wanted_threads() -> int:
    """For our own kernels and tasks. Within a task, the other cores have work already."""
    return 1 if _held.is_task else _held.threads or torch.get_num_threads()


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold torch to one thread. ``wanted_threads`` stays as it was."""
    with _torch_on(1, held=_held.threads or torch.get_num_threads()):
        yield


@contextmanager
def all_threads() -> Iterator[None]:
    """Give torch its threads back, for the user's code and for torch's own large layers."""
    with _torch_on(_held.threads or torch.get_num_threads(), held=0):
        yield


@contextmanager
def _torch_on(threads: int, held: int) -> Iterator[None]:
    with ExitStack() as undo:
        if threads != (before := torch.get_num_threads()):
            torch.set_num_threads(threads)
            undo.callback(torch.set_num_threads, before)
            undo.callback(setattr, _held, "threads", _held.threads)
            _held.threads = held
        yield


@one_thread()
def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """``list(map(function, items))``, for a function that reads no global random generator."""
    items, numbers, gradients = list(items), itertools.count(), torch.is_grad_enabled()
    if (threads := wanted_threads()) == 1 or len(items) < 2:
        return list(map(function, items))
    results: dict[int, Result] = {}

    def work() -> None:
        _held.is_task = True
        try:
            with torch.set_grad_enabled(gradients):
                while (number := next(numbers)) < len(items):
                    results[number] = function(items[number])
        finally:
            _held.is_task = False
            while next(numbers) < len(items):  # after an error or Ctrl-C, no further item begins
                pass

    helpers = [_pool(os.getpid()).submit(copy_context().run, work) for _ in items[1:threads]]
    try:
        work()
    finally:
        wait(begun := [helper for helper in helpers if not helper.cancel()])
    for helper in begun:
        helper.result()
    return [results[number] for number in range(len(items))]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "sbitool", torch.set_num_threads, (1,))
