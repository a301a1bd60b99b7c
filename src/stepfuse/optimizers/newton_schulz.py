"""The Newton-Schulz iteration that Muon uses to make matrices nearly orthogonal."""

from __future__ import annotations

import torch
from torch import Tensor


def product_dtype(stack: Tensor) -> torch.dtype:
    return torch.bfloat16


def orthogonalize(stack: Tensor, a: float, b: float, c: float, steps: int, eps: float) -> Tensor:
    x = stack.flatten(2)
    tall = x.shape[1] > x.shape[2]
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=eps)).to(product_dtype(x))
    x = x.mT if tall else x
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(stack.shape)
