"""A float32 vector type for Numba, so that kernels vectorise by construction.

Inside a kernel, ``load`` gives ``LANES`` floats that support arithmetic and comparison,
with each other and with scalars. LLVM maps them onto whatever registers the CPU has.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

_CHOSEN = config.CPU_FEATURES  # type: ignore[attr-defined]
_FEATURES = codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN
LANES = 16 if "+avx512f" in _FEATURES else 8

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
POINTER = types.CPointer(types.float32)


class _Lanes(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name=name)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if self == VECTOR and isinstance(other, types.Number) else None


VECTOR, MASK = _Lanes("sbitool.vector"), _Lanes("sbitool.mask")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, _FLOATS if kind == VECTOR else _INTS)


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", **options)  # type: ignore[call-overload]


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point, cached on disk where any cache folder is writable."""
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        return numba.njit(function, nogil=True, error_model="numpy")


def _primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn ``emit(builder, *values)`` into a function that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        typers = {
            1: lambda context, a: (signature, lower),
            2: lambda context, a, b: (signature, lower),
            3: lambda context, a, b, c: (signature, lower),
        }
        typer = typers[len(signature.args)]
        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _ints(value: int) -> ir.Constant:
    return ir.Constant(_INTS, [value] * LANES)


def _slot(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _FLOATS.as_pointer())


@lower_cast(types.Number, _Lanes)
def _broadcast(context: Any, builder: Any, source: Any, _: Any, value: Any) -> Any:
    scalar = context.cast(builder, value, source, types.float32)
    first = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(first, first, _ints(0))


def _define_operator(function: Any, result: _Lanes, emit: Callable[..., Any]) -> None:
    @type_callable(function)
    def _typer(context: Any) -> Any:
        return lambda a, b: result(VECTOR, VECTOR) if VECTOR in (a, b) else None

    @lower_builtin(function, _Lanes, _Lanes)
    def _lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *values)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.sext(builder.fcmp_ordered(sign, a, b), _INTS)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), VECTOR, _arithmetic(_instruction))
    _define_operator(getattr(operator, "i" + _name), VECTOR, _arithmetic(_instruction))
for _name, _sign in {"lt": "<", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_operator(getattr(operator, _name), MASK, _comparison(_sign))


def _address(context: Any, array: Any) -> Any:
    """A pointer to a contiguous float32 array, which the caller must keep alive."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return POINTER(array), lower


address: Any = intrinsic(_address)


@_primitive(POINTER(POINTER, types.intp))
def advance(builder: Any, pointer: Any, count: Any) -> Any:
    return builder.gep(pointer, [count])


@_primitive(VECTOR(POINTER, types.intp))
def load(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(_slot(builder, pointer, index), align=4)


@_primitive(types.void(POINTER, types.intp, VECTOR))
def store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, _slot(builder, pointer, index), align=4)


@_primitive(types.void(POINTER, types.intp, VECTOR))
def accumulate(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    slot = _slot(builder, pointer, index)
    total = builder.fadd(builder.load(slot, align=4), value, flags=["contract"])
    builder.store(total, slot, align=4)


@_primitive(VECTOR(VECTOR))
def splat(builder: Any, value: Any) -> Any:
    return value


@_primitive(VECTOR(MASK, VECTOR, VECTOR))
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", mask, _ints(0)), a, b)


@_primitive(VECTOR(VECTOR, types.intp))
def first_lanes(builder: Any, value: Any, count: Any) -> Any:
    """``value`` with zeros from lane ``count`` on."""
    limit = builder.insert_element(_ints(0), builder.trunc(count, _INT), _INT(0))
    limits = builder.shuffle_vector(limit, limit, _ints(0))
    kept = builder.icmp_signed("<", ir.Constant(_INTS, list(range(LANES))), limits)
    return builder.select(kept, value, ir.Constant(_FLOATS, None))


@_primitive(VECTOR(VECTOR))
def sqrt(builder: Any, value: Any) -> Any:
    kind, name = ir.FunctionType(_FLOATS, [_FLOATS]), f"llvm.sqrt.v{LANES}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])


@_primitive(types.void(POINTER, POINTER, types.intp))
def transpose_block(builder: Any, source: Any, target: Any, stride: Any) -> None:
    """Transpose a square of ``LANES`` rows, ``stride`` apart in both source and target."""
    offsets = [builder.mul(stride, stride.type(row)) for row in range(LANES)]
    rows = [builder.load(_slot(builder, source, offset), align=4) for offset in offsets]
    half = LANES // 2
    zips = [[start + i // 2 + i % 2 * LANES for i in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        rows = [
            builder.shuffle_vector(rows[i], rows[i + half], ir.Constant(_INTS, order))
            for i in range(half)
            for order in zips
        ]
    for row, offset in zip(rows, offsets, strict=True):
        builder.store(row, _slot(builder, target, offset), align=4)


@_primitive(VECTOR(VECTOR))
def _low_bits_as_exponent(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(value, _INTS), _ints(23)), _FLOATS)


@_primitive(VECTOR(VECTOR))
def _exponent(builder: Any, value: Any) -> Any:
    """The ``e`` that brings ``value / 2**e`` within a factor of sqrt(2) of one."""
    above_root_half = builder.sub(builder.bitcast(value, _INTS), _ints(0x3F3504F3))
    return builder.sitofp(builder.ashr(above_root_half, _ints(23)), _FLOATS)


# Adding this rounds to a whole number, and leaves that plus the exponent bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LN2 = 0.6931471805599453


@inner
def clamp(x: Any, low: Any, high: Any) -> Any:
    return where(x < low, low, where(x > high, high, x))


@inner
def exp(x: Any) -> Any:
    """Within 2 ulp. The argument is capped at 50, which keeps products clear of subnormals."""
    x = clamp(x, -50.0, 50.0)
    rounded = x * (1 / _LN2) + _ROUNDER
    power = rounded - _ROUNDER
    r = x - power * 0.693359375 - power * (_LN2 - 0.693359375)
    tail = 1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720)))
    return (1.0 + r * (1.0 + r * (0.5 + r * tail))) * _low_bits_as_exponent(rounded)


@inner
def log(x: Any) -> Any:
    """For positive, normal ``x``."""
    power = _exponent(x)
    mantissa = x * _low_bits_as_exponent(_ROUNDER - power)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    q = s * s
    return power * _LN2 + s * (2.0 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))


@inner
def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp(0.0 - x))
