"""The gradient on its way to the rule: unscaled, clipped, and negated for `maximize`."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from stepfuse.graph.values import Value
from stepfuse.graph.vocabulary import minimum, shared, sqrt, square_sum

# Shared numbers: what a GradScaler hands over, and the sum of the squares of all gradients.
GRAD_SCALE, FOUND_INF, GRAD_SQUARES = "grad_scale", "found_inf", "grad_squares"


def scaler_inputs(grad_scale: Any, found_inf: Any) -> dict[str, Any]:
    if grad_scale is None and found_inf is None:
        return {}
    return {GRAD_SCALE: 1.0 if grad_scale is None else grad_scale, FOUND_INF: 0.0 if found_inf is None else found_inf}


def norm_of_all(grad: Value | None) -> Value:
    """The norm of all gradients. A program that has one adds to it."""
    return sqrt(shared(GRAD_SQUARES, None if grad is None else square_sum(grad)))


def clip_factor(max_norm: Value, total_norm: Value) -> Value:
    return minimum(max_norm / (total_norm + 1e-6), 1.0)


def factor_and_verdict(grad: Value | None, hp: Any, inputs: Collection[str]) -> tuple[Value | None, Value | None]:
    """What to multiply the gradient by, and whether the step happens. Each is None where there is no question."""
    factor, active = (1 / shared(GRAD_SCALE), shared(FOUND_INF) == 0) if GRAD_SCALE in inputs else (None, None)
    if hp.max_grad_norm is None:
        return factor, active
    total_norm = norm_of_all(grad) if factor is None else norm_of_all(grad) * factor
    clip, finite = clip_factor(hp.max_grad_norm, total_norm), total_norm < math.inf
    return (clip, finite) if factor is None or active is None else (clip * factor, active & finite)


def as_the_rule_sees_it(grad: Value, factor: Value | None, hp: Any) -> Value:
    scaled = grad if factor is None else grad * factor
    return -scaled if hp.maximize else scaled
