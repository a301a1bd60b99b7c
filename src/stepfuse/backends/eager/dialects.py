"""The functions that a sweep's code calls: on lists of tensors, or on one tensor. A final underscore means in place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfuse.graph.interpreter import OPERATIONS

# The operations that are both a method and a foreach function, and torch's name for each.
_IN_BOTH = {
    **{
        op: op
        for op in ("add", "sub", "mul", "div", "neg", "sqrt", "exp", "log", "floor", "sign", "reciprocal", "lerp")
    },
    "absolute": "abs",
    "power": "pow",
    "maximum": "clamp_min",
    "minimum": "clamp_max",
}
_METHODS = {
    **_IN_BOTH,
    **{f"bit_{op}": f"bitwise_{op}" for op in ("and", "or", "xor")},
    "shift_left": "bitwise_left_shift",
    "shift_signed": "bitwise_right_shift",
    "clamp": "clamp",
}


def _expand(value: Tensor | float, model: Tensor, dtype: torch.dtype) -> Tensor:
    result = torch.empty_like(model, dtype=dtype)
    return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)


def _select(mask: Any, a: Any, b: Any, dtype: torch.dtype) -> Tensor:
    model = next(each for each in (a, b, mask) if isinstance(each, Tensor))
    mask, a, b = (each if isinstance(each, Tensor) else model.new_full((), each, dtype=dtype) for each in (mask, a, b))
    return torch.where(mask != 0, a, b)


def _comparison(compare: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Into an empty tensor of the operands' dtype: the CPU writes booleans seven times as slowly.
    return lambda a, b: compare(a, b, out=a.new_empty(0))


def _on_one_tensor(suffix: str) -> dict[str, Callable[..., Any]]:
    add, addcmul, addcdiv, nan_to_num = (
        getattr(Tensor, op + suffix) for op in ("add", "addcmul", "addcdiv", "nan_to_num")
    )
    functions: dict[str, Any] = {op: getattr(Tensor, name + suffix) for op, name in _METHODS.items()} | {
        "add_scaled": lambda x, y, scale: add(x, y, alpha=scale),
        "addcmul": lambda x, y, z, scale: addcmul(x, y, z, value=scale),
        "addcdiv": lambda x, y, z, scale: addcdiv(x, y, z, value=scale),
        "replace_nan": lambda x, number: nan_to_num(x, number, math.inf, -math.inf),
    }
    return {op + suffix: function for op, function in functions.items()}


def _on_lists(suffix: str) -> dict[str, Callable[..., Any]]:
    names = _IN_BOTH | {"addcmul": "addcmul", "addcdiv": "addcdiv"}
    functions = {op + suffix: getattr(torch, f"_foreach_{name}{suffix}") for op, name in names.items()}
    add = functions["add" + suffix]

    def add_scaled(x: list[Tensor], y: list[Tensor], scale: float | list[float]) -> Any:
        if not isinstance(scale, list):
            return add(x, y, alpha=scale)
        # `alpha` takes no list, and multiplying first would round differently than for equal scales.
        alike, results = defaultdict(list), dict[int, Tensor]()
        for at, each in enumerate(scale):
            alike[each].append(at)
        for each, places in alike.items():
            results |= zip(
                places, add([x[at] for at in places], [y[at] for at in places], alpha=each) or (), strict=False
            )
        return [results[at] for at in sorted(results)]

    return functions | {"add_scaled" + suffix: add_scaled}


def _one_by_one(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def mapped(*args: Any) -> list[Tensor]:
        count = next(len(each) for each in args if isinstance(each, list | tuple))
        return list(map(function, *(each if isinstance(each, list | tuple) else [each] * count for each in args)))

    return mapped


ON_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **_on_one_tensor(""),
    **_on_one_tensor("_"),
    **{op: _comparison(getattr(torch, op)) for op in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{op + "_": getattr(Tensor, op + "_") for op in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{op: OPERATIONS[op] for op in ("shift_right", "block_max")},
    "cast": Tensor.type,
    "bitcast": Tensor.view,
    "expand": _expand,
    "select": _select,
    "rsub": torch.rsub,
    "clone": Tensor.clone,
    "copy_": Tensor.copy_,
}
ON_LISTS: dict[str, Callable[..., Any]] = {
    **_on_lists(""),
    **_on_lists("_"),
    **{op: _one_by_one(ON_ONE_TENSOR[op]) for op in ("cast", "bitcast", "expand", "select", "clone")},
    "copy_": torch._foreach_copy_,
}
