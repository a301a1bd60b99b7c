"""The Newton-Schulz iteration that Muon uses to make matrices nearly orthogonal."""

from __future__ import annotations

import torch
from torch import Tensor

# How many elements are worked on at a time: what a CPU's cache holds, and what bounds a GPU's temporaries.
_CPU_PIECE, _GPU_PIECE = 1 << 21, 1 << 27
# Iterations on the Gram matrix amplify its rounding error. With runs of these lengths before it is formed anew,
# the error in bfloat16 stays that of the plain iteration.
_FIRST_RUN, _LATER_RUNS = 3, 2
# The ratio of sides above which such runs take fewer operations.
_OBLONG = 1.5


def product_dtype(stack: Tensor) -> torch.dtype:
    """bfloat16, as in torch, where the device multiplies it in hardware. Elsewhere it is many times slower."""
    if stack.is_cpu:
        features = torch.cpu.get_capabilities()
        native = torch.backends.mkldnn.enabled and any(
            features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")
        )
    else:
        native = not stack.is_cuda or torch.cuda.get_device_capability(stack.device) >= (8, 0)
    return torch.bfloat16 if native and not stack.requires_grad else stack.dtype


def _polynomial(gram: Tensor, steps: int, a: float, b: float, c: float) -> Tensor:
    """The matrix by which `steps` iterations multiply X, from X's Gram matrix alone."""
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    product = factor.clone()
    product.diagonal(dim1=1, dim2=2).add_(a)
    for _ in range(steps - 1):
        half = torch.baddbmm(gram, factor, gram, beta=a)
        gram = torch.baddbmm(half, half, factor, beta=a)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        product = torch.baddbmm(product, factor, product, beta=a)
    return product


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
        x = matrices[start : start + at_a_time]
        x = (x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=eps)).to(dtype)
        done = 0
        while done < steps:
            run = min(int(steps) - done, _LATER_RUNS if done else _FIRST_RUN) if is_oblong else 1
            x = (
                x @ _polynomial(x.mT @ x, run, a, b, c).mT
                if rows > columns
                else _polynomial(x @ x.mT, run, a, b, c) @ x
            )
            done += run
        results[start : start + at_a_time] = x
    return results.view(stack.shape)
