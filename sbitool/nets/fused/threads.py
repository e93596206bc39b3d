"""Shares a kernel's tasks among threads.

Each thread takes the next task from a counter until none is left, so a result never depends on
how many took part. The threads are torch's own OpenMP team where it can be reached: that team
spins for milliseconds after each torch operation, and would keep the cores from a second pool.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from multiprocessing.context import SpawnProcess
from time import perf_counter, thread_time
from typing import TYPE_CHECKING

import torch

from ..._threads import wanted_threads

if TYPE_CHECKING:
    from numba.core.ccallback import CFunc

# Sharing may lose this many seconds, as it does while sleeping threads wake, before it rests.
_CREDIT = 0.05
# It then rests this many times as long as it lost, which bounds its cost on a busy machine.
_REST = 30
# Time in which another job had the core must not count as work. Windows counts in steps of 16 ms.
_own_time = perf_counter if os.name == "nt" else thread_time


class _Balance(threading.local):
    """The seconds that sharing has saved the calling thread of late."""

    seconds = _CREDIT
    resting_until = 0.0


_balance = _Balance()
_FIRST_PROCESS = os.getpid()


def available() -> int:
    """Torch's number of threads, within the cores granted; one while other jobs hold them."""
    wanted = wanted_threads()
    if wanted == 1 or perf_counter() < _balance.resting_until:
        return 1
    return min(wanted, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else wanted


class Call:
    """A kernel whose ``job`` is two counters and then the ``arguments``. It may run many times.

    The counters number the tasks and the threads. The kernel returns how many tasks it did.
    """

    def __init__(self, kernel: CFunc, arguments: Sequence[int], tasks: int) -> None:
        self.work, self.address, self.tasks = kernel.ctypes, ctypes.c_void_p(kernel.address), tasks
        self.job = (ctypes.c_int64 * (2 + len(arguments)))(0, 0, *arguments)

    def point(self, argument: int, tensor: torch.Tensor) -> None:
        """Make the argument of this number the tensor's address."""
        self.job[2 + argument] = tensor.data_ptr()

    def share(self, threads: int) -> None:
        """Ask for one thread or all that are ``available``: OpenMP ends those that are left out."""
        work, job, tasks = self.work, self.job, self.tasks
        job[0] = job[1] = 0
        if threads == 1:
            work(job)
            return
        openmp, start = _openmp(os.getpid()), perf_counter()
        if openmp:
            begin, join = openmp
            try:
                begin(self.address, job, threads)
                began, done, ended = _own_time(), work(job), _own_time()
            finally:
                join()
        else:
            pool, helpers = _pool(os.getpid()), list[Future[int]]()
            try:
                helpers += (pool.submit(work, job) for _ in range(1, min(threads, tasks)))
                began, done, ended = _own_time(), work(job), _own_time()
            finally:
                wait([helper for helper in helpers if not helper.cancel()])
        _settle((ended - began) * tasks / (done or tasks) - (perf_counter() - start))


def _settle(saved: float) -> None:
    _balance.seconds = min(_balance.seconds + saved, _CREDIT)
    if _balance.seconds < 0:
        _balance.resting_until = perf_counter() + _REST * min(_CREDIT - _balance.seconds, 0.1)
        _balance.seconds = _CREDIT


@cache
def _openmp(process: int) -> tuple[ctypes._NamedFuncPointer, ctypes._NamedFuncPointer] | None:
    """What begins and joins a team. A fork has none: OpenMP would wait for its parent's threads."""
    library = ctypes.CDLL(torch._C.__file__)
    spawned = isinstance(multiprocessing.current_process(), SpawnProcess)
    forked = process != _FIRST_PROCESS or (multiprocessing.parent_process() and not spawned)
    if forked or not hasattr(library, "GOMP_parallel_start"):
        return None
    return library.GOMP_parallel_start, library.GOMP_parallel_end


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sbitool")
