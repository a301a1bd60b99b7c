"""Plain statements of the rules that torch lacks, written from their papers and run in float64."""

import math
from typing import ClassVar

import torch


class Reference(torch.optim.Optimizer):
    defaults: ClassVar[dict]

    def __init__(self, params, **settings):
        super().__init__(params, {"maximize": False, "weight_decay": 0, **type(self).defaults, **settings})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    w, g = param, param.grad.to_dense()
                    if w.is_complex():
                        w, g = torch.view_as_real(w), torch.view_as_real(g)
                    self.update(w, -g if group["maximize"] else g, self.state[param], group)


def adam_moments(g, state, betas):
    state["step"] = state.get("step", 0) + 1
    state["exp_avg"] = betas[0] * state.get("exp_avg", 0) + (1 - betas[0]) * g
    state["exp_avg_sq"] = betas[1] * state.get("exp_avg_sq", 0) + (1 - betas[1]) * g.square()
    return state["step"], state["exp_avg"], state["exp_avg_sq"]


class LARS(Reference):
    defaults: ClassVar = dict(
        momentum=0,
        dampening=0,
        nesterov=False,
        trust_coefficient=1e-3,
        eps=1e-8,
        adapt=True,
        trust_clip=False,
        denominator="sum",
        lr_in_momentum=False,
    )

    def update(self, w, g, state, h):
        d = g + h["weight_decay"] * w
        if h["adapt"]:
            top, bottom = w.norm().item(), (g if h["denominator"] == "sum" else d).norm().item()
            q = 1.0
            if top and bottom:
                q = (
                    h["trust_coefficient"]
                    * top
                    / (bottom + h["weight_decay"] * top * (h["denominator"] == "sum") + h["eps"])
                )
            d = d * (min(q / h["lr"], 1) if h["trust_clip"] and h["lr"] else q)
        if h["lr_in_momentum"]:
            d = d * h["lr"]
        if h["momentum"]:
            old = state.get("momentum_buffer")
            b = state["momentum_buffer"] = d if old is None else h["momentum"] * old + (1 - h["dampening"]) * d
            d = d + h["momentum"] * b if h["nesterov"] else b
        w -= d if h["lr_in_momentum"] else h["lr"] * d


class Lion(Reference):
    defaults: ClassVar = dict(lr=1e-4, betas=(0.9, 0.99))

    def update(self, w, g, state, h):
        m = state.get("exp_avg", torch.zeros_like(g))
        w -= h["lr"] * (g.lerp(m, h["betas"][0]).sign() + h["weight_decay"] * w)
        state["exp_avg"] = g.lerp(m, h["betas"][1])


class LAMB(Reference):
    defaults: ClassVar = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-6, adapt=True, trust_clip=False)

    def update(self, w, g, state, h):
        t, m, v = adam_moments(g, state, h["betas"])
        r = m / (1 - h["betas"][0] ** t) / ((v / (1 - h["betas"][1] ** t)).sqrt() + h["eps"]) + h["weight_decay"] * w
        q = w.norm() / r.norm() if h["adapt"] and w.norm() and r.norm() else 1
        w -= h["lr"] * r * (min(q, 1) if h["trust_clip"] else q)


class SparseAdam(Reference):
    """On dense gradients, which torch's refuses."""

    defaults: ClassVar = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8)

    def update(self, w, g, state, h):
        t, m, v = adam_moments(g, state, h["betas"])
        w -= h["lr"] * h["weight_decay"] * w
        w -= h["lr"] * math.sqrt(1 - h["betas"][1] ** t) / (1 - h["betas"][0] ** t) * m / (v.sqrt() + h["eps"])


class NAdam(Reference):
    defaults: ClassVar = dict(
        lr=2e-3,
        betas=(0.9, 0.999),
        eps=1e-8,
        gradient_weight="scheduled",
        decay=lambda beta1, t: beta1 * (1 - 0.96 ** (t * 4e-3) / 2),
    )

    def update(self, w, g, state, h):
        t, m, v = adam_moments(g, state, h["betas"])
        mus = [h["decay"](h["betas"][0], k) for k in range(1, t + 2)]
        c = 1 - (mus[-2] if h["gradient_weight"] == "scheduled" else h["betas"][0])
        ahead = c * g / (1 - math.prod(mus[:-1])) + mus[-1] * m / (1 - math.prod(mus))
        w -= h["lr"] * ahead / ((v / (1 - h["betas"][1] ** t)).sqrt() + h["eps"])


class Muon(Reference):
    """The iteration acts on each singular value, so this applies it there, exactly. torch's runs in bfloat16."""

    defaults: ClassVar = dict(
        lr=1e-3,
        weight_decay=0.1,
        momentum=0.95,
        nesterov=True,
        ns_coefficients=(3.4445, -4.775, 2.0315),
        eps=1e-7,
        ns_steps=5,
        adjust_lr_fn=None,
    )

    def update(self, w, g, state, h):
        b = state["momentum_buffer"] = h["momentum"] * state.get("momentum_buffer", 0) + (1 - h["momentum"]) * g
        d = (g.lerp(b, h["momentum"]) if h["nesterov"] else b).flatten(1)
        if not d.numel():
            return
        u, s, v = torch.linalg.svd(d / d.norm().clamp(min=h["eps"]), full_matrices=False)
        for _ in range(h["ns_steps"]):
            s = sum(k * s**power for k, power in zip(h["ns_coefficients"], (1, 3, 5), strict=True))
        rows, columns = d.shape
        scales = {"match_rms_adamw": 0.2 * max(rows, columns) ** 0.5, "spectral_unclamped": (rows / columns) ** 0.5}
        scale = scales.get(h["adjust_lr_fn"], max(1, rows / columns) ** 0.5)
        w -= h["lr"] * (h["weight_decay"] * w + scale * (u * s @ v).reshape(w.shape))
