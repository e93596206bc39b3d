"""Keeps the user's torch settings out of our code, and hands them back to the user's own.

They are the default dtype and device, autocast, inference mode, and matrix products in TF32 or
bfloat16. Torch keeps the dtype and the products' precision for the whole process, and the others
for each thread. Torch also takes a thread for each core, whatever a container grants.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, TypeVar, cast

import torch

from ._options import granted_cores
from ._threads import all_threads

Decorated = TypeVar("Decorated", bound=Callable[..., object])
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_DEVICE_CURE = (
    "Lower training_batch_size, or draw fewer at a time; keep the pairs on the host with "
    "append_simulations(..., data_device='cpu'); or use device='cpu'."
)
_HOST_CURE = (
    "Lower the budget or training_batch_size, draw fewer at a time, or give the job more memory. "
    "Pairs that do not fit can stay on disk: simulate(..., store=, load=False), then append_store."
)


class _ThreadSettings(NamedTuple):
    inference: bool = False
    autocast: tuple[bool, ...] = (False,) * len(_AUTOCAST_DEVICES)
    default_device: bool = False  # whether it is another than the CPU

    @classmethod
    def now(cls) -> _ThreadSettings:
        autocast = tuple(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))
        elsewhere = not torch.empty(0).is_cpu
        return cls(torch.is_inference_mode_enabled(), autocast, elsewhere)

    def replace(self, old: _ThreadSettings, undo: ExitStack) -> None:
        if self.inference != old.inference:
            undo.enter_context(torch.inference_mode(self.inference))
            undo.enter_context(torch.no_grad())  # leaving inference mode switches gradients on
        for kind, now, before in zip(_AUTOCAST_DEVICES, self.autocast, old.autocast, strict=True):
            if now != before:
                torch.set_autocast_enabled(kind, now)
                undo.callback(torch.set_autocast_enabled, kind, before)
        # A default device is a hook on torch's functions.
        if self.default_device and not old.default_device:
            undo.enter_context(vars(torch._C)["_EnableTorchFunction"]())
        elif old.default_device and not self.default_device:
            undo.enter_context(torch._C.DisableTorchFunction())


class _ProcessSettings:
    """These are ours while any thread is in our code, and the user's again after the last."""

    def __init__(self) -> None:
        self.lock, self.threads, self.undo = threading.Lock(), 0, ExitStack()

    def enter(self) -> None:
        with self.lock:
            self.threads += 1
            if torch.get_default_dtype() != torch.float32:
                self.undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
            products = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul")  # noqa: B009
            if any(kind.fp32_precision in ("tf32", "bf16") for kind in products):
                for kind in products:
                    self.undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
                with suppress(RuntimeError):  # it has no value where only fp32_precision was set
                    older = torch.get_float32_matmul_precision()
                    self.undo.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")

    def leave(self) -> None:
        with self.lock:
            self.threads -= 1
            if not self.threads:
                self.undo.close()


class _Held(threading.local):
    settings: _ThreadSettings | None = None  # the user's, while this thread is in our code


_OURS, _process, _held = _ThreadSettings(), _ProcessSettings(), _Held()
_cores = functools.cache(granted_cores)


def own_settings(target: Decorated) -> Decorated:
    """Run a function, or a class's constructor and public methods, under torch's defaults."""
    if isinstance(target, type):
        for name, member in list(vars(target).items()):
            if name.startswith("_") and name not in ("__init__", "__call__"):
                continue
            if inspect.isfunction(member):
                setattr(target, name, own_settings(member))
            elif type(member) is property and member.fget:
                setattr(target, name, member.getter(own_settings(member.fget)))
        return target

    @functools.wraps(target)
    def call(*args: object, **kwargs: object) -> object:
        if _held.settings is not None:
            return target(*args, **kwargs)
        with ExitStack() as undo:
            _process.enter()
            undo.callback(_process.leave)
            undo.callback(setattr, _held, "settings", None)
            _held.settings = _ThreadSettings.now()
            _OURS.replace(_held.settings, undo)
            if (threads := torch.get_num_threads()) > 1 and threads > _cores():
                undo.callback(torch.set_num_threads, threads)
                torch.set_num_threads(_cores())
            try:
                return target(*args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                _name_the_cure(error, vars(error).get("stage", target.__name__))
                raise

    return cast(Decorated, call)


def _name_the_cure(error: Exception, stage: str) -> None:
    on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    if not (on_host or is_out_of_memory(error)) or "ran out of memory in" in str(error):
        return
    where, cure = ("machine", _HOST_CURE) if on_host else ("device", _DEVICE_CURE)
    kept = "Simulations and checkpoints so far are kept."
    message = f"The {where} ran out of memory in the stage {stage!r}. {cure} {kept}\n{error}"
    if on_host:  # torch gives a RuntimeError, and NumPy a class whose text cannot be changed
        vars(plain := MemoryError(message)).update(vars(error))
        raise plain from error
    error.args = (message,)


@contextmanager
def user_settings() -> Iterator[None]:
    """Within ``own_settings``, run the user's own function as it would run in their script."""
    with all_threads(), ExitStack() as undo:
        if (settings := _held.settings) is not None:
            _process.leave()
            undo.callback(_process.enter)
            undo.callback(setattr, _held, "settings", settings)
            _held.settings = None
            settings.replace(_OURS, undo)
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device's memory ran out. MPS says so with a plain ``RuntimeError``."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)
