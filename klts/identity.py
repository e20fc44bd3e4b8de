"""Identifies a user's guide, converter or judge in stored settings, so that a resumed run detects a change."""

import functools
import hashlib
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_DEPTH = 6  # of the objects that a function reaches


def identify_function(function: Any) -> str:
    """Returns `name@CODE+STATE`.

    CODE is a digest of the bytecode. STATE is a digest of the values that it reads: bound arguments, defaults,
    closure variables, globals and attributes. A callable object can set `__name__` to give its own identity.
    """
    name, code = getattr(function, "__name__", type(function).__name__), getattr(function, "__code__", None)
    if code is not None:
        constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
        name += f"@{_compute_digest([code.co_code, code.co_names, constants])[:8]}"
    elif hasattr(function, "__name__") and not hasattr(function, "__wrapped__"):
        return name
    return f"{name}+{_compute_digest(_describe(function, _MAX_DEPTH))[:16]}"


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _describe(value: Any, depth: int) -> Any:
    """Returns a value whose repr is the same in every process."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return value.__name__
    if depth == 0:
        return type(value).__name__
    if hasattr(value, "__array__") and hasattr(value, "shape"):
        return _describe_array(value)
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(item, depth - 1)) for item in value)
    return [_describe(part, depth - 1) for part in _get_parts(value)]


def _describe_array(array: Any) -> Any:
    try:
        return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()
    except (TypeError, RuntimeError):  # another framework's tensor, on a device or with a gradient
        return tuple(array.shape)


def _get_parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_get_captured_values(value)]
    if hasattr(value, "__wrapped__"):  # jax.jit, functools.cache
        return [value.__wrapped__]
    attributes = dict(getattr(value, "__dict__", {}))
    attributes |= {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return [type(value), type(value).__call__ if callable(value) else None, attributes]


def _get_captured_values(function: types.FunctionType) -> list[Any]:
    """Returns the closure's values, and the globals that are data or functions of the same module."""

    def list_names(code: types.CodeType) -> list[str]:
        nested = [list_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)]
        return [*code.co_names, *(name for names in nested for name in names)]

    values = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    for value in (function.__globals__[name] for name in list_names(function.__code__) if name in function.__globals__):
        is_data = isinstance(value, str | int | float | list | tuple | dict | set | frozenset | np.ndarray)
        if is_data or getattr(value, "__module__", None) == function.__module__:
            values.append(value)
    return values
