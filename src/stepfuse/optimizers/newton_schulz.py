"""The Newton-Schulz iteration that Muon uses to make matrices nearly orthogonal."""

from __future__ import annotations

import torch
from torch import Tensor

# How many elements are worked on at a time: what a CPU's cache holds, and what bounds a GPU's temporaries.
_CPU_PIECE, _GPU_PIECE = 1 << 21, 1 << 27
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


def _iterate(x: Tensor, twice: bool, a: float, b: float, c: float) -> Tensor:
    """One or two iterations. The second gets its Gram matrix from the first's, which is cheaper if X is oblong."""
    is_tall = x.shape[1] > x.shape[2]
    gram = x.mT @ x if is_tall else x @ x.mT
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    if not twice:
        return torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
    half = torch.baddbmm(gram, factor, gram, beta=a)
    gram = torch.baddbmm(half, half, factor, beta=a)
    first = factor.clone()
    first.diagonal(dim1=1, dim2=2).add_(a)
    both = torch.baddbmm(first, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), first, beta=a)
    return x @ both.mT if is_tall else both @ x


def orthogonalize(stack: Tensor, a: float, b: float, c: float, steps: int, eps: float) -> Tensor:
    """Repeat X = aX + b(XX')X + c(XX')(XX')X on each matrix of the stack, scaled to a norm of one."""
    if not stack.numel():
        return stack
    matrices, dtype = stack.flatten(2), product_dtype(stack)
    rows, columns = matrices.shape[1:]
    is_oblong = max(rows, columns) > _OBLONG * min(rows, columns)
    at_a_time = max((_CPU_PIECE if stack.is_cpu else _GPU_PIECE) // (rows * columns), 1)
    results = torch.empty_like(matrices) if stack.requires_grad else matrices
    for start in range(0, len(matrices), at_a_time):
        x = _normalized(matrices[start : start + at_a_time], eps).to(dtype)
        # Three iterations from one Gram matrix would save more, but multiply the error in bfloat16 by up to six.
        pairs = int(steps) // 2 if is_oblong else 0
        for turn in range(int(steps) - pairs):
            x = _iterate(x, turn < pairs, a, b, c)
        results[start : start + at_a_time] = x
    return results.view(stack.shape)
