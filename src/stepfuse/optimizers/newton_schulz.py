"""The Newton-Schulz iteration that Muon uses to make matrices nearly orthogonal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.optimizers.checks import check

Triple = tuple[float, float, float]
Coefficients = Triple | Sequence[Triple] | str

# Amsel and others 2025, arXiv 2505.16932. Each polynomial is applied to X/1.02, a margin against rounding.
_POLAR_EXPRESS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
)
_NAMED = {"polar_express": [(a / 1.02, b / 1.02**3, c / 1.02**5) for a, b, c in _POLAR_EXPRESS]}
_MOST_ITERATIONS = 99
# How many elements are worked on at a time: what the cache of a CPU thread holds, and what bounds a GPU's temporaries.
_THREAD_PIECE, _GPU_PIECE = 1 << 19, 1 << 27
# The ratio of sides above which paired iterations take fewer operations.
_OBLONG = 1.5


def product_dtype(stack: Tensor) -> torch.dtype:
    """bfloat16, as in torch, where the device multiplies it in hardware. Elsewhere it is many times slower."""
    if stack.is_cpu:
        # oneDNN runs the products, and claims support where it only emulates.
        in_hardware = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
        native = in_hardware and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else:
        native = not stack.is_cuda or torch.cuda.get_device_capability(stack.device) >= (8, 0)
    return torch.bfloat16 if native and not stack.requires_grad else stack.dtype


def _normalized(x: Tensor, eps: float) -> Tensor:
    """Each matrix over max(its norm, eps). Dividing by the largest entry first keeps the squares within range."""
    divide = Tensor.div if x.requires_grad else Tensor.div_
    largest = torch.maximum(x.amax(dim=(1, 2), keepdim=True), -x.amin(dim=(1, 2), keepdim=True))
    x = divide(x, largest.clamp(min=eps))
    return divide(x, torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1))


def _iterate(x: Tensor, first: Triple, second: Triple | None = None) -> Tensor:
    """One or two iterations. The second gets its Gram matrix from the first's, which is cheaper if X is oblong."""
    is_tall, (a, b, c) = x.shape[1] > x.shape[2], first
    gram = x.mT @ x if is_tall else x @ x.mT
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    if second is None:
        return torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
    half = torch.baddbmm(gram, factor, gram, beta=a)
    gram = torch.baddbmm(half, half, factor, beta=a)
    earlier = factor.clone()
    earlier.diagonal(dim1=1, dim2=2).add_(a)
    a, b, c = second
    both = torch.baddbmm(earlier, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), earlier, beta=a)
    return x @ both.mT if is_tall else both @ x


def schedule(coefficients: Coefficients, steps: int) -> list[Triple]:
    """A triple for each iteration."""
    table: Any = _NAMED.get(coefficients, ()) if isinstance(coefficients, str) else coefficients
    is_table = _length(table) and _length(table[0]) > 1
    rows = list(table) if is_table else [table]
    expected = f"three numbers, such a triple for each iteration, or one of {list(_NAMED)}"
    check("ns_coefficients", coefficients, all(map(_is_triple, rows)), expected)
    check("ns_steps", steps, steps in range(_MOST_ITERATIONS + 1), f"a whole number up to {_MOST_ITERATIONS}")
    if is_table:
        check("ns_steps", steps, steps == len(rows), f"{len(rows)}, the number of triples in ns_coefficients")
    return [(float(a), float(b), float(c)) for a, b, c in rows] * (1 if is_table else int(steps))


def _length(value: Any) -> int:
    """Zero for a number."""
    return len(value) if hasattr(value, "__getitem__") and getattr(value, "ndim", None) != 0 else 0


def _is_triple(row: Any) -> bool:
    return _length(row) == 3 and all(hasattr(each, "__float__") for each in row)


def orthogonalize(stack: Tensor, coefficients: Coefficients, steps: int, eps: float, stacked: bool | None) -> Tensor:
    """Repeat X = aX + b(XX')X + c(XX')(XX')X on each matrix of the stack, scaled to a norm of one."""
    if cause := ambiguity(stack.shape[1:], stacked):
        raise ValueError(cause)
    matrices, dtype = stack.flatten(0, -3) if stacked else stack.flatten(2), product_dtype(stack)
    rows, columns = matrices.shape[1:]
    # Three iterations from one Gram matrix would save more, but multiply the error in bfloat16 by up to six.
    triples, at_once = schedule(coefficients, steps), 2 if max(rows, columns) > _OBLONG * min(rows, columns) else 1
    piece = _THREAD_PIECE * max(torch.get_num_threads(), 2) if stack.is_cpu else _GPU_PIECE
    at_a_time = max(piece // (rows * columns), 1)
    results = torch.empty_like(matrices) if stack.requires_grad else matrices
    for start in range(0, len(matrices), at_a_time):
        x = _normalized(matrices[start : start + at_a_time], eps).to(dtype)
        for turn in range(0, len(triples), at_once):
            x = _iterate(x, *triples[turn : turn + at_once])
        results[start : start + at_a_time] = x
    return results.view(stack.shape)


def ambiguity(shape: Sequence[int], stacked: bool | None) -> str | None:
    """Why the matrices of a tensor are not known, if they are not."""
    if len(shape) != 3 or stacked is not None:
        return None
    return (
        f"a tensor of shape {tuple(shape)} may be a stack of matrices, as experts are, or one matrix of its first "
        "dimension by the rest, as a convolution is; give Muon or its group stacked=True or stacked=False"
    )
