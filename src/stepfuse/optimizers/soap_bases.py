"""SOAP's work on whole tensors. Each function takes stacks.

Each rotated dimension, or side, of length n has an n by n Gram matrix and basis. A tensor's Gram matrices lie
end to end in one vector, and so do its bases.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from stepfuse.backends.cpu.products import Multiply, products


class Side(NamedTuple):
    """A dimension of `length`, between others of `before` and `after` elements. Its matrices begin at `start`."""

    before: int
    length: int
    after: int
    start: int

    def matrices(self, packed: Tensor) -> Tensor:
        n = self.length
        return packed.as_strided((packed.size(0), n, n), (packed.stride(0), n, 1), packed.storage_offset() + self.start)

    def fibres(self, x: Tensor) -> Tensor:
        """Each tensor as a matrix with a row for each index of this side."""
        return x.reshape(-1, self.before, self.length, self.after).transpose(1, 2).flatten(2)

    def multiplied(self, multiply: Multiply, x: Tensor, matrices: Tensor) -> Tensor:
        """Each fibre along this side, as a row, times its tensor's matrix."""
        before, length, after, _ = self
        if after == 1:
            product = multiply(x.reshape(-1, before, length), matrices)
        else:
            product = multiply(matrices.mT, self.fibres(x)).view(-1, length, before, after).transpose(1, 2)
        return product.reshape(x.shape)


@lru_cache(maxsize=256)
def sides_of(shape: Sequence[int], longest: int) -> tuple[Side, ...]:
    sides, start = [], 0
    for dim, length in enumerate(shape):
        if 1 < length <= longest:
            sides.append(Side(math.prod(shape[:dim]), length, math.prod(shape[dim + 1 :]), start))
            start += length**2
    return tuple(sides)


def packed_shape(shape: Sequence[int], max_precond_dim: int) -> tuple[int]:
    return (sum(side.length**2 for side in sides_of(shape, max_precond_dim)),)


def _rotated(multiply: Multiply, x: Tensor, bases: Tensor, longest: int, back: bool = False) -> Tensor:
    for side in sides_of(x.shape[1:], longest):
        x = side.multiplied(multiply, x, side.matrices(bases).mT if back else side.matrices(bases))
    return x


def _absorbed(multiply: Multiply, g: Tensor, grams: Tensor, bases: Tensor, longest: int) -> Tensor:
    """Add the gradient to the Gram matrices, and return it rotated."""
    for side in sides_of(g.shape[1:], longest):
        multiply(fibres := side.fibres(g), fibres.mT, side.matrices(grams))
    return _rotated(multiply, g, bases, longest)


def _tamed(grams: Tensor) -> Tensor:
    """With the same eigenvectors, and entries up to one. No decomposition takes what has overflowed."""
    largest = grams.diagonal(dim1=1, dim2=2).amax(1).clamp(min=torch.finfo(grams.dtype).tiny)
    return (grams / largest[:, None, None]).nan_to_num_(0.0, 0.0, 0.0)


def _decomposed(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """In float64 on the CPU, where the device lacks the function or it fails, as it may on repeated eigenvalues."""
    try:
        result = function(matrices)
        if result.is_meta or math.isfinite(result.sum()):
            return result
    except (torch.linalg.LinAlgError, NotImplementedError):
        pass
    return function(matrices.cpu().double()).to(matrices.dtype).to(matrices.device)


def _refresh(m: Tensor, v: Tensor, grams: Tensor, bases: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """One power iteration on each basis, in place. Returns the moments in the new ones."""
    m, _ = out_of_bases(m, bases, longest)
    for side in sides_of(m.shape[1:], longest):
        basis = side.matrices(bases)
        product = torch.bmm(_tamed(side.matrices(grams)), basis)
        order = (basis * product).sum(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
        basis.copy_(_decomposed(lambda x: torch.linalg.qr(x).Q, product.gather(2, order.expand_as(product))))
        split = v.view(-1, *side[:3])
        v = split.gather(2, order[..., None].expand_as(split)).view(v.shape)
    return products(_rotated, (m, bases), longest), v


def into_bases(
    g: Tensor, m: Tensor, v: Tensor, grams: Tensor, bases: Tensor, beta: float, longest: int, first: bool, due: bool
) -> tuple[Tensor | None, ...]:
    """Returns the rotated gradient, which means nothing on the first step, and the new state."""
    if due:
        m, v = _refresh(m, v, grams, bases, longest)
    rotated = products(_absorbed, (g, grams, bases), longest, decay=float(beta))
    for side in sides_of(g.shape[1:], longest) if first else ():
        vectors = _decomposed(lambda x: torch.linalg.eigh(x).eigenvectors, _tamed(side.matrices(grams)))
        side.matrices(bases).copy_(vectors.flip(2))
    return rotated, m, v, grams, bases if first or due else None


def out_of_bases(x: Tensor, bases: Tensor, longest: int) -> tuple[Tensor, None]:
    return products(_rotated, (x, bases), longest, True), None
