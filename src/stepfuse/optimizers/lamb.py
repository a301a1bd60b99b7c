"""LAMB (You and others 2019, arXiv 1904.00962)."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from stepfuse.ops import Count, NonNegative, Signed, Value, minimum, norm, rule, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import corrected_root, moments
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import FlagsAndOptions

# timm's switches for variants that this rule lacks, with the values that turn them off.
_TIMM_VARIANTS = {"bias_correction": True, "grad_averaging": True, "decoupled_decay": False, "caution": False}
_TIMM_ONLY = {*_TIMM_VARIANTS, "always_adapt", "corrected_weight_decay", "max_lr_snapshot", "foreach", "step"}


@rule({"trust_clip": False}, step=Count(), exp_avg=Signed(flush=True), exp_avg_sq=NonNegative(flush="eps"))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    m, v = moments(g, state, hp)
    r = m / (1 - hp.betas[0] ** state.step) / (corrected_root(v, state, hp) + hp.eps)
    d = r + hp.weight_decay * p if hp.weight_decay else r
    q = where((norm(p) == 0) | (norm(d) == 0), 1.0, norm(p) / norm(d)) if hp.adapt else 1.0
    rate = hp.lr * (minimum(q, 1.0) if hp.trust_clip else q)
    return p - (rate * r + rate * hp.weight_decay * p if hp.weight_decay else rate * r)  # so its decay is decoupled


class LAMB(Optimizer):
    """AdamW whose step for each tensor is scaled to that tensor's norm.

    Args:
        adapt: false gives plain AdamW, as is usual for biases and norms.
        trust_clip: never let the ratio of norms exceed 1.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        adapt: bool = True,
        trust_clip: bool = False,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, adapt=adapt, trust_clip=trust_clip)
        super().__init__(params, defaults, **options)

    def convert_checkpoint(self, saved: StateDict) -> StateDict:
        """timm's Lamb counts steps per group, and adapts only where there is weight decay unless told otherwise."""
        if not all("always_adapt" in group for group in saved["param_groups"]):
            return saved
        groups, state = [], dict(saved["state"])
        for group in saved["param_groups"]:
            for key, plain in _TIMM_VARIANTS.items():
                if group.get(key, plain) != plain:
                    raise ValueError(f"the checkpoint is of timm's Lamb with {key}={group[key]}, which LAMB lacks")
            for key in state.keys() & {*group["params"], *map(str, group["params"])}:
                state[key] = state[key] | {"step": group.get("step", 0)}
            adapt = bool(group["always_adapt"] or group["weight_decay"])
            groups.append({key: value for key, value in group.items() if key not in _TIMM_ONLY} | {"adapt": adapt})
        return {"state": state, "param_groups": groups}
