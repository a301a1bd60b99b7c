"""Cautious updates (Liang and others 2024, arXiv 2411.16085) and cautious weight decay (arXiv 2510.12402)."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from stepfuse.graph.hyperparameters import Hyperparameters
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.values import Operand, Value
from stepfuse.graph.vocabulary import maximum, mean, where


class _Parts(NamedTuple):
    """A value as `factor * weight + rest`, where the factor is one number per tensor. None stands for zero."""

    factor: Operand | None
    rest: Operand | None


def _opposes(a: Value, b: Value) -> Value:
    """Whether `a * b < 0`. The product itself could underflow."""
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


def with_caution(old: Value, new: Value, grad: Value, hp: Hyperparameters, asked: Container[str]) -> Value:
    """The new weight. The step is read off the rule's graph, since `old - new` would round small ones away.

    A rule that has `asked` for one of the options applies that itself.
    """
    masks_step, masks_decay = (getattr(hp, key) and key not in asked for key in ("caution", "cautious_decay"))
    if not (masks_step or masks_decay):
        return new
    factor, move = _split(new.node, old.node, True)
    if factor is None or not isinstance(move, Value) or move.node.level is not Level.ELEMENT:
        factor, move = 1.0, new - old
    direction = _with_the_sign_of(move.node, hp)
    if masks_step:
        descends = _opposes(direction, grad)
        move = move * descends / maximum(mean(descends), 1e-3)
    if not isinstance(factor, Value) and factor == 1:
        return old + move
    decay = (factor - 1) * old
    if masks_decay:
        grows = _opposes(direction, -old)
        decay = decay * ~(grows & descends if masks_step else grows)
    return old + (decay + move)


def _split(value: Node, weight: Node, leads: bool) -> _Parts:
    """Only the term that `leads` to the weight is multiplied out: in `p - lr * (g + wd * p)`, the decay is coupled."""
    args = value.args
    if value is weight:
        return _Parts(1.0, None)
    if value.op in ("add", "sub"):
        left = _split(args[0], weight, leads)
        right = _split(args[1], weight, leads and left.factor is None)
        if left.factor is not None or right.factor is not None:
            return _Parts(*(_joined(a, b, value.op) for a, b in zip(left, right, strict=True)))
    for varying, scale in (args, args[::-1]) if value.op == "mul" else ():
        if scale.level is Level.TENSOR:
            inner = _split(varying, weight, leads)
            if inner.factor is not None and (leads or inner.rest is None):
                exact = Value(scale.args[0] if scale.op == "cast" else scale)
                return _Parts(*(None if each is None else exact * each for each in inner))
    if value.op == "where" and args[0].level is Level.TENSOR:
        yes, no = (_split(each, weight, leads) for each in args[1:])
        if yes.factor is not None and no.factor is not None:
            pairs = ([0.0 if each is None else each for each in pair] for pair in zip(yes, no, strict=True))
            return _Parts(*(where(Value(args[0]), *pair) for pair in pairs))
    return _Parts(None, Value(value))


def _joined(a: Operand | None, b: Operand | None, op: str) -> Operand | None:
    if b is None:
        return a
    b = -b if op == "sub" else b
    return b if a is None else a + b


def _with_the_sign_of(value: Node, hp: Hyperparameters) -> Value:
    """`value` without its positive denominators, which the sweep that counts the mask then need not read or compute."""
    if value.op == "div" and _is_non_negative(value.args[1], hp):
        return _with_the_sign_of(value.args[0], hp)
    return -_with_the_sign_of(value.args[0], hp) if value.op == "neg" else Value(value)


def _is_non_negative(value: Node, hp: Hyperparameters) -> bool:
    if value.op in ("cast", "add", "mul", "div"):
        return all(_is_non_negative(each, hp) for each in value.args)
    if value.op == "number":
        setting, index = getattr(hp, value.attr[0]), value.attr[1]
        return bool((setting if index is None else setting[index]) >= 0)
    return value.op in ("sqrt", "absolute") or (value.op == "const" and value.attr >= 0)
