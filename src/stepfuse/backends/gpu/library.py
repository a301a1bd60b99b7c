"""The Triton functions that are the same for every program. Only generated code and the launcher import this."""

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

from stepfuse.backends.gpu.numbers import ADDRESSED_DTYPES

_KINDS = tl.constexpr(len(ADDRESSED_DTYPES))


@triton.jit
def nothing() -> None:
    """Launching this shows whether Triton works."""


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """libdevice's pow is missing from Triton's interpreter."""
    size = tl.where(exponent == 0, 1.0, tl.exp(exponent * tl.log(tl.abs(base))))
    parity = exponent - 2 * tl.floor(exponent * 0.5)
    return tl.where(base >= 0, size, tl.where(parity == 0, size, tl.where(parity == 1, -size, float("nan"))))


@triton.jit
def number_at(reference: tl.tensor) -> tl.tensor:
    """The number behind a reference from `numbers.bits_and_reference`."""
    address, kind = reference // _KINDS, reference % _KINDS
    if kind == 0:
        number = tl.load(address.to(tl.pointer_type(tl.float64)))
    elif kind == 1:
        number = tl.load(address.to(tl.pointer_type(tl.float32))).to(tl.float64)
    elif kind == 2:
        number = tl.load(address.to(tl.pointer_type(tl.float16))).to(tl.float64)
    else:
        bits = tl.load(address.to(tl.pointer_type(tl.int16))).to(tl.int32) << 16
        number = bits.to(tl.float32, bitcast=True).to(tl.float64)
    return number


@triton.jit
def largest(values: tl.tensor) -> tl.tensor:
    """tl.max would drop a NaN."""
    return tl.max(values) + tl.sum(tl.where(values != values, values, 0.0))


@triton.jit
def add_parts(parts: tl.tensor, results: tl.tensor, count: tl.tensor, terms: tl.tensor) -> None:
    """Add up `terms` rows of `count` numbers. The programs along the grid's second axis share the work."""
    if terms < 32:
        _add_parts(parts, results, count, terms, 4, 256)
    elif terms < 8192:
        _add_parts(parts, results, count, terms, 32, 32)
    else:
        _add_parts(parts, results, count, terms, 512, 2)


@triton.jit
def _add_parts(
    parts: tl.tensor, results: tl.tensor, count: tl.tensor, terms: tl.tensor, TERMS: tl.constexpr, COUNT: tl.constexpr
) -> None:
    start = tl.program_id(1).to(tl.int64) * COUNT
    while start < count:
        at = start + tl.arange(0, COUNT)[None, :]
        total, done = tl.full((TERMS, COUNT), 0.0, tl.float64), tl.full((), 0, tl.int64)
        while done < terms:
            term = done + tl.arange(0, TERMS)[:, None]
            total += tl.load(parts + term * count + at, mask=(term < terms) & (at < count), other=0).to(tl.float64)
            done += TERMS
        tl.store(results + at, tl.sum(total, 0, keep_dims=True), mask=at < count)
        start += tl.num_programs(1) * COUNT
