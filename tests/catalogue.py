"""The one list of optimizers that every property is tested over."""

from dataclasses import dataclass, field

import pytest
import torch

import stepfuse

import references


@dataclass
class Case:
    name: str
    # Settings that use most of the rule. Tests of other properties take these.
    settings: dict
    # Further settings, each tried on its own on top of the defaults.
    variants: list = field(default_factory=list)
    # Whether a sparse gradient changes only its stored entries, under `settings`.
    lazy: bool = True
    needs: dict = field(default_factory=dict)

    @property
    def cls(self):
        return getattr(stepfuse, self.name)

    @property
    def namesake(self):
        return getattr(torch.optim, self.name, None)

    @property
    def is_matrix_rule(self):
        return self.name in ("Muon", "Adafactor", "CAME", "RowwiseAdagrad")

    def make(self, params, **settings):
        return self.cls(params, **self.settings | settings)

    def oracle(self, params, **settings):
        """torch's plain loop where it has the rule and the settings, and our reference where not."""
        reference = getattr(references, self.name, None)
        if reference and (self.name != "NAdam" or {"decay", "gradient_weight"} & settings.keys()):
            return reference(params, **settings)
        return self.namesake(params, foreach=False, **settings)

    def shapes(self, shapes):
        """Muon takes only matrices."""
        return [shape if len(shape) > 1 or self.name != "Muon" else (1, *shape, 1)[:2] for shape in shapes]


def halving(beta1, t):
    return beta1 * (1 - 0.5**t)


BETAS = {"betas": (0.8, 0.9), "eps": 1e-2}
DECOUPLED = {"weight_decay": 0.3, "decoupled_weight_decay": True}
AVERAGING = {"warmup_steps": 3, "r": 1.0, "weight_lr_power": 1.0}
# Random gradients lead nowhere, so that Prodigy's d might stay. Coupled decay gives them a direction.
PULLED = {"d0": 0.01, "d_coef": 10.0, "weight_decay": 3.0, "decouple": False}
MOMENTUM = [{"momentum": 0.9}, {"momentum": 0.8, "nesterov": True}, {"weight_decay": 0.3}]

CASES = [
    Case("Adadelta", {"weight_decay": 0.1}, [{"rho": 0.5, "eps": 1e-2, "lr": 0.3}]),
    Case(
        "NAdam",
        {"lr": 0.01, "weight_decay": 0.1},
        [BETAS, DECOUPLED, {"momentum_decay": 0.5}, {"decay": halving}, {"gradient_weight": "beta1"}],
    ),
    Case("SparseAdam", {"lr": 0.01}, [BETAS, {"weight_decay": 0.3}]),
    Case(
        "LARS",
        {"lr": 0.5, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1, "trust_coefficient": 0.02},
        [
            *MOMENTUM,
            {"eps": 0.5},
            {"adapt": False},
            {"trust_clip": True},
            {"denominator": "update", "weight_decay": 0.3},
            {"lr_in_momentum": True, "momentum": 0.9},
        ],
        lazy=False,
        needs={"lr": 0.5},
    ),
    Case("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}, MOMENTUM, lazy=False),
    Case("Adam", {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True}, [BETAS, DECOUPLED]),
    Case("AdamW", {"lr": 0.01}, [BETAS, {"weight_decay": 0}, {"amsgrad": True, "betas": (0.5, 0.5)}]),
    Case("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}, [{"weight_decay": 0.3, "eps": 0.1}]),
    Case("RowwiseAdagrad", {"weight_decay": 0.1, "initial_accumulator_value": 0.5}, [{"lr": 0.1, "eps": 0.1}]),
    Case("Adamax", {"lr": 0.01, "weight_decay": 0.1}, [BETAS]),
    Case("ASGD", {"t0": 1, "weight_decay": 0.1}, [{"lambd": 0.1, "alpha": 0.5}]),
    Case("RAdam", {"lr": 0.01, "weight_decay": 0.1}, [BETAS, DECOUPLED]),
    Case("RMSprop", {"momentum": 0.5, "centered": True}, [{"alpha": 0.5, "eps": 0.1, "weight_decay": 0.3}]),
    Case("Rprop", {}, [{"etas": (0.3, 1.5), "step_sizes": (5e-3, 2e-2)}]),
    Case("Lion", {"lr": 0.01, "weight_decay": 0.1}, [{"betas": (0.3, 0.5)}]),
    Case("LAMB", {"lr": 0.01, "weight_decay": 0.1}, [BETAS, {"adapt": False}, {"trust_clip": True}], lazy=False),
    Case(
        "Adafactor", {"weight_decay": 0.1}, [{"beta2_decay": -0.3, "d": 2.0, "eps": (0.5, 2.0), "lr": 0.6}], lazy=False
    ),
    Case(
        "Muon",
        {"lr": 0.02},
        [
            {"nesterov": False, "momentum": 0.5},
            {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3},
            {"adjust_lr_fn": "spectral_unclamped"},
            {"ns_coefficients": (1.5, -0.5, 0.0), "weight_decay": 0},
        ],
        lazy=False,
    ),
    Case(
        "AdEMAMix",
        {"lr": 0.01, "weight_decay": 0.1, "beta3_warmup": 4, "alpha_warmup": 5},
        [{"betas": (0.5, 0.8, 0.9), "alpha": 4.0, "eps": 0.1}, {"beta3_warmup": 4, "alpha_warmup": 5}],
    ),
    Case(
        "ADOPT", {"lr": 0.01, "weight_decay": 0.1}, [BETAS | {"clip_exp": None, "weight_decay": 0.3, "decouple": True}]
    ),
    Case(
        "Adan",
        {"lr": 0.01, "weight_decay": 0.1},
        [{"betas": (0.5, 0.7, 0.9), "eps": 0.1, "weight_decay": 0.3, "no_prox": True}],
    ),
    Case("StableAdamW", {"lr": 0.01}, [BETAS | {"weight_decay": 0}], lazy=False),
    Case(
        "CAME",
        {"lr": 1e-3, "weight_decay": 0.1},
        [{"betas": (0.5, 0.8, 0.9), "eps": (0.1, 0.2), "clip_threshold": 0.5}],
        lazy=False,
        needs={"lr": 1e-3},
    ),
    Case("SGDScheduleFree", {"lr": 0.1, "weight_decay": 0.1}, [AVERAGING | {"momentum": 0.5}], lazy=False),
    Case("AdamWScheduleFree", {"lr": 0.01, "weight_decay": 0.1, "warmup_steps": 3}, [AVERAGING | BETAS], lazy=False),
    Case(
        "RAdamScheduleFree",
        {"lr": 0.01, "weight_decay": 0.1, "silent_sgd_phase": False},
        [BETAS | {"r": 1.0, "weight_lr_power": 1.0}],
        lazy=False,
    ),
    Case(
        "Prodigy",
        {"d0": 0.01, "d_coef": 4.0, "weight_decay": 0.1},
        [
            PULLED | BETAS | {"beta3": 0.5, "use_bias_correction": True, "safeguard_warmup": True},
            PULLED | {"growth_rate": 1.01},
        ],
        lazy=False,
    ),
]
BY_NAME = {case.name: case for case in CASES}


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def only(*names):
    return over([BY_NAME[name] for name in names])


every_case = over(CASES)
torch_cases = over([case for case in CASES if case.namesake])
elementwise_cases = over([case for case in CASES if not case.is_matrix_rule])
