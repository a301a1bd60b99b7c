"""Range checks for constructor arguments. The messages start as torch's do, so code that matches them keeps working."""

from __future__ import annotations

from torch import Tensor

_SPOKEN = {"lr": "learning rate", "eps": "epsilon value"}


def check(name: str, value: object, is_valid: object, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"Invalid {_SPOKEN.get(name, name + ' value')}: {value} ({name} must be {expected})")


def check_non_negative(**values: float | Tensor) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number, not {value!r}")
        check(name, value, value >= 0, "0 or more")


def check_positive(**values: float | Tensor) -> None:
    check_non_negative(**values)
    for name, value in values.items():
        check(name, value, value > 0, "more than 0")


def check_betas(betas: tuple[float | Tensor, ...], count: int = 2) -> None:
    check("betas", betas, len(betas) == count, f"{count} numbers")
    for index, beta in enumerate(betas):
        if isinstance(beta, Tensor) and beta.numel() != 1:
            raise ValueError(f"Tensor betas[{index}] must be 1-element")
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta} (betas must be from 0 to below 1)")


def check_momentum(momentum: float, dampening: float, nesterov: bool) -> None:
    check_non_negative(momentum=momentum)
    check("dampening", dampening, 0 <= dampening <= 1, "from 0 to 1")
    if nesterov and (momentum <= 0 or dampening != 0):
        raise ValueError("Nesterov momentum requires a momentum and zero dampening")
