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


class RowwiseAdagrad(Reference):
    defaults: ClassVar = dict(lr=1e-2, initial_accumulator_value=0, eps=1e-10)

    def update(self, w, g, state, group):
        g = g + group["weight_decay"] * w
        squares = g.square().mean(tuple(range(1, g.dim())), keepdim=True) if g.dim() > 1 else g.square()
        state["sum"] = state.get("sum", group["initial_accumulator_value"]) + squares
        w -= group["lr"] * g / (state["sum"].sqrt() + group["eps"])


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
        stacked=False,
    )

    def update(self, w, g, state, h):
        b = state["momentum_buffer"] = h["momentum"] * state.get("momentum_buffer", 0) + (1 - h["momentum"]) * g
        d = g.lerp(b, h["momentum"]) if h["nesterov"] else b
        d = d if h["stacked"] else d.flatten(1)
        if not d.numel():
            return
        u, s, v = torch.linalg.svd(d / d.norm(dim=(-2, -1), keepdim=True).clamp(min=h["eps"]), full_matrices=False)
        for triple in torch.tensor(h["ns_coefficients"], dtype=s.dtype).expand(h["ns_steps"], 3):
            s = sum(k * s**power for k, power in zip(triple, (1, 3, 5), strict=True))
        rows, columns = d.shape[-2:]
        scales = {"match_rms_adamw": 0.2 * max(rows, columns) ** 0.5, "spectral_unclamped": (rows / columns) ** 0.5}
        scale = scales.get(h["adjust_lr_fn"], max(1, rows / columns) ** 0.5)
        w -= h["lr"] * (h["weight_decay"] * w + scale * (u * s[..., None, :] @ v).reshape(w.shape))


class SOAP(Reference):
    """With the first moment in the parameter's own basis, as in the paper."""

    defaults: ClassVar = dict(
        lr=3e-3,
        betas=(0.95, 0.95),
        shampoo_beta=None,
        eps=1e-8,
        weight_decay=0.01,
        precondition_frequency=10,
        max_precond_dim=10000,
        precondition_1d=False,
    )

    def update(self, w, g, state, h):
        (beta1, beta2), t = h["betas"], state.get("step", 0)
        beta = beta2 if h["shampoo_beta"] is None else h["shampoo_beta"]
        state["step"] = t + 1
        # Apart from the state, which is compared: ours is in other bases.
        own = vars(self).setdefault(f"of {id(state)}", {"m": 0 * g, "v": 0 * g, "L": {}, "Q": {}})

        def rotated(x, back=False):
            for dim, q in own["Q"].items():
                x = (x.movedim(dim, -1) @ (q.T if back else q)).movedim(-1, dim)
            return x

        if t:
            own["m"], own["v"] = g.lerp(own["m"], beta1), rotated(g).square().lerp(own["v"], beta2)
            u = rotated(rotated(own["m"]) / (own["v"].sqrt() + h["eps"]), back=True)
            w -= h["lr"] * math.sqrt(1 - beta2**t) / (1 - beta1**t) * u
            w *= 1 - h["lr"] * h["weight_decay"]
        for dim, length in enumerate(g.shape if g.dim() > 1 or h["precondition_1d"] else ()):
            if g.numel() and length <= h["max_precond_dim"]:
                rows = g.movedim(dim, 0).reshape(length, -1)
                gram = own["L"][dim] = beta * own["L"].get(dim, 0) + (1 - beta) * rows @ rows.T
                if not t:
                    own["Q"][dim] = torch.linalg.eigh(gram).eigenvectors.flip(1)
                elif t % h["precondition_frequency"] == 0:
                    order = (own["Q"][dim].T @ gram @ own["Q"][dim]).diag().argsort(descending=True)
                    own["v"] = own["v"].index_select(dim, order)
                    own["Q"][dim] = torch.linalg.qr(gram @ own["Q"][dim][:, order]).Q


def ema(state, key, x, beta):
    state[key] = beta * state.get(key, 0) + (1 - beta) * x
    return state[key]


class AdEMAMix(Reference):
    defaults: ClassVar = dict(lr=1e-3, betas=(0.9, 0.999, 0.9999), alpha=2, beta3_warmup=0, alpha_warmup=0, eps=1e-8)

    def update(self, w, g, state, h):
        (t, m, v), (beta1, beta2, beta3) = adam_moments(g, state, h["betas"]), h["betas"]
        alpha, k = h["alpha"] * t / max(t, h["alpha_warmup"]), t / max(t, h["beta3_warmup"])
        half_life = (1 - k) * math.log(0.5, beta1) + k * math.log(0.5, beta3)
        s = ema(state, "exp_avg_slow", g, 0.5 ** (1 / half_life))
        u = (m / (1 - beta1**t) + alpha * s) / ((v / (1 - beta2**t)).sqrt() + h["eps"])
        w -= h["lr"] * (u + h["weight_decay"] * w)


class ADOPT(Reference):
    defaults: ClassVar = dict(lr=1e-3, betas=(0.9, 0.9999), eps=1e-6, clip_exp=0.25, decouple=False)

    def update(self, w, g, state, h):
        t = state["step"] = state.get("step", 0) + 1
        g = g if h["decouple"] else g + h["weight_decay"] * w
        if t > 1:
            limit = math.inf if h["clip_exp"] is None else (t - 1) ** h["clip_exp"]
            u = (g / state["exp_avg_sq"].sqrt().clamp(min=h["eps"])).clamp(-limit, limit)
            w -= h["lr"] * (ema(state, "exp_avg", u, h["betas"][0]) + h["decouple"] * h["weight_decay"] * w)
        ema(state, "exp_avg_sq", g.square(), h["betas"][1] if t > 1 else 0)


class Adan(Reference):
    defaults: ClassVar = dict(lr=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8, no_prox=False)

    def update(self, w, g, state, h):
        t = state["step"] = state.get("step", 0) + 1
        delta, state["last_grad"] = g - state.get("last_grad", g), g.clone()
        inputs = {"exp_avg": g, "exp_avg_diff": delta, "exp_avg_sq": (g + h["betas"][1] * delta).square()}
        m, d, n = (
            ema(state, *pair, beta) / (1 - beta**t) for pair, beta in zip(inputs.items(), h["betas"], strict=True)
        )
        u, decay = h["lr"] * (m + h["betas"][1] * d) / (n.sqrt() + h["eps"]), h["lr"] * h["weight_decay"]
        w.copy_(w * (1 - decay) - u if h["no_prox"] else (w - u) / (1 + decay))


class StableAdamW(Reference):
    defaults: ClassVar = dict(lr=1e-3, betas=(0.9, 0.99), eps=1e-6, weight_decay=0.01)

    def update(self, w, g, state, h):
        t, m, v = adam_moments(g, state, h["betas"])
        m, v = m / (1 - h["betas"][0] ** t), v / (1 - h["betas"][1] ** t)
        rate = h["lr"] / max(1, (g.square() / v.clamp(min=h["eps"] ** 2)).mean().sqrt())
        w -= rate * (m / (v.sqrt() + h["eps"]) + h["weight_decay"] * w)


class CAME(Reference):
    defaults: ClassVar = dict(eps=(1e-30, 1e-16), clip_threshold=1.0, betas=(0.9, 0.999, 0.9999))

    def update(self, w, g, state, h):
        def root(key, x, beta):
            if w.dim() < 2:
                return ema(state, key, x, beta).sqrt()
            r, c = ema(state, key + "_row", x.mean(-1, True), beta), ema(state, key + "_col", x.mean(-2, True), beta)
            return (r / r.mean(-2, True) * c).sqrt()

        u = g / root("exp_avg_sq", g.square() + h["eps"][0], h["betas"][1])
        u = u / max(1, u.square().mean().sqrt() / h["clip_threshold"])
        m = ema(state, "exp_avg", u, h["betas"][0])
        d = m if w.dim() < 2 else m / root("exp_avg_res", (u - m).square() + h["eps"][1], h["betas"][2])
        w -= h["lr"] * (d + h["weight_decay"] * w)


class SGDScheduleFree(Reference):
    """As the paper has it, with the average x written out."""

    defaults: ClassVar = dict(lr=1.0, momentum=0.9, warmup_steps=0, r=0, weight_lr_power=2)

    def step(self):
        for h in self.param_groups:
            t = h["t"] = h.get("t", 0) + 1
            h["rate"] = h["lr"] * self.share_of_rate(t, h)
            h["top"] = max(h.get("top", 0), h["rate"])
            weight = t ** h["r"] * h["top"] ** h["weight_lr_power"]
            h["weights"] = h.get("weights", 0) + weight
            h["c"] = weight and weight / h["weights"]
        super().step()

    def share_of_rate(self, t, h):
        return t / max(t, h["warmup_steps"])

    def direction(self, g, state, h):
        return g

    def update(self, w, g, state, h):
        beta, z = h["betas"][0] if "betas" in h else h["momentum"], state.get("z", w)
        x = (w - (1 - beta) * z) / beta
        z = z - h["rate"] * (self.direction(g, state, h) + h["weight_decay"] * w)
        if h["lr"] or "z" in state:
            state["z"] = z
        w.copy_(z.lerp(x.lerp(z, h["c"]), beta))


class AdamWScheduleFree(SGDScheduleFree):
    defaults: ClassVar = dict(lr=0.0025, betas=(0.9, 0.999), eps=1e-8, warmup_steps=0, r=0, weight_lr_power=2)

    def direction(self, g, state, h):
        v = ema(state, "exp_avg_sq", g.square(), h["betas"][1])
        return g / ((v / (1 - h["betas"][1] ** h["t"])).sqrt() + h["eps"])


class RAdamScheduleFree(AdamWScheduleFree):
    defaults: ClassVar = AdamWScheduleFree.defaults | {"silent_sgd_phase": True}

    def share_of_rate(self, t, h):
        beta = h["betas"][1]
        limit = 2 / (1 - beta) - 1
        rho = h["rho"] = limit - 2 * t * beta**t / (1 - beta**t)
        if rho <= 4:
            return 0 if h["silent_sgd_phase"] else 1
        return math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))

    def direction(self, g, state, h):
        adaptive = super().direction(g, state, h)
        return adaptive if h["rho"] > 4 else g


class Prodigy(Reference):
    """Its first pass over the parameters gathers the sums, and its second moves them."""

    defaults: ClassVar = dict(
        lr=1.0,
        betas=(0.9, 0.999),
        beta3=None,
        eps=1e-8,
        decouple=True,
        use_bias_correction=False,
        safeguard_warmup=False,
        d0=1e-6,
        d_coef=1.0,
        growth_rate=math.inf,
    )

    def step(self):
        h = self.param_groups[0]
        self.t, self.d, numerator, d_max = h.get("saved", (1, h["d0"], 0.0, h["d0"]))
        self.beta3, self.progress, self.denominator, self.moves = h["beta3"] or h["betas"][1] ** 0.5, 0.0, 0.0, []
        super().step()
        if self.denominator:
            numerator = self.beta3 * numerator + self.progress
            estimate = h["d_coef"] * numerator / self.denominator
            d_max = max(d_max, estimate)
            self.d = min(d_max, (max(self.d, estimate) if self.d == h["d0"] else self.d) * h["growth_rate"])
            h["saved"] = self.t + 1, self.d, numerator, d_max
            with torch.no_grad():
                for w, rate, m, v, h in self.moves:
                    w -= rate * (m / (v.sqrt() + self.d * h["eps"]) + h["decouple"] * h["weight_decay"] * w)

    def update(self, w, g, state, h):
        if not h["lr"]:
            return
        d, (beta1, beta2), start = self.d, h["betas"], state.setdefault("p0", w.clone())
        rate = d * h["lr"] * (math.sqrt(1 - beta2**self.t) / (1 - beta1**self.t) if h["use_bias_correction"] else 1)
        g = g if h["decouple"] else g + h["weight_decay"] * w
        state["s"] = self.beta3 * state.get("s", 0) + d / h["d0"] * (d if h["safeguard_warmup"] else rate) * g
        self.progress += d / h["d0"] * rate * (g * (start - w)).sum().item()
        self.denominator += state["s"].abs().sum().item()
        m, v = ema(state, "exp_avg", d * g, beta1), ema(state, "exp_avg_sq", (d * g).square(), beta2)
        self.moves.append((w, rate, m, v, h))
