"""The rules that torch lacks against their authors' packages, on a model with several groups."""

import copy
import inspect
import sys
from functools import partial

import came_pytorch
import optimi
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch

import stepfuse

from harness import assert_near, default_float64, make_params, refused, step, through_file

pytestmark = pytest.mark.usefixtures("timm_optim")
STEPS = 14


def ademamix(groups, beta3_warmup=None, alpha_warmup=None, alpha=2.0, **settings):
    assert beta3_warmup == alpha_warmup
    return pytorch_optimizer.AdEMAMix(groups, alpha=alpha, t_alpha_beta3=alpha_warmup, weight_decouple=True, **settings)


def adopt(groups, clip_exp=0.25, decouple=False, **settings):
    return sys.modules["timm.optim"].Adopt(groups, clip_exp=clip_exp, decoupled=decouple, **settings)


AUTHORS = {
    "AdamWScheduleFree": schedulefree.AdamWScheduleFree,
    "SGDScheduleFree": schedulefree.SGDScheduleFree,
    "RAdamScheduleFree": schedulefree.RAdamScheduleFree,
    "Prodigy": prodigyopt.Prodigy,
    "AdEMAMix": ademamix,
    "ADOPT": adopt,
    "Adan": lambda groups, **settings: sys.modules["timm.optim"].Adan(groups, **settings),
    "StableAdamW": partial(optimi.StableAdamW, triton=False),
    "CAME": came_pytorch.CAME,
    "AdamW": lambda groups, **settings: sys.modules["timm.optim"].AdamWLegacy(groups, **settings),
}
LOADABLE = [
    ("AdamWScheduleFree", {"lr": 0.02, "warmup_steps": 9, "r": 0.5}),
    ("SGDScheduleFree", {"lr": 0.1, "momentum": 0.8, "weight_lr_power": 1, "warmup_steps": 3}),
    ("RAdamScheduleFree", {"lr": 0.05}),
    ("Prodigy", {"d0": 1e-4}),
]
SETTINGS = [
    *LOADABLE,
    ("AdamWScheduleFree", {}),
    ("RAdamScheduleFree", {"silent_sgd_phase": False, "betas": (0.8, 0.9)}),
    ("Prodigy", {"use_bias_correction": True, "safeguard_warmup": True, "d_coef": 5.0}),
    ("Prodigy", {"betas": (0.0, 0.9), "beta3": 0.8, "decouple": False, "growth_rate": 1.2, "eps": 1e-2}),
    ("AdEMAMix", {"lr": 0.01}),
    ("AdEMAMix", {"lr": 0.01, "alpha": 5.0, "beta3_warmup": 9, "alpha_warmup": 9}),
    ("ADOPT", {"lr": 0.01}),
    ("ADOPT", {"lr": 0.01, "clip_exp": None, "decouple": True, "eps": 1e-2}),
    ("Adan", {"lr": 0.01}),
    ("Adan", {"lr": 0.01, "no_prox": True}),
    ("StableAdamW", {"lr": 0.05}),
    ("CAME", {"lr": 1e-3}),
    ("CAME", {"lr": 1e-3, "clip_threshold": 0.5, "betas": (0.5, 0.8, 0.9), "eps": (1e-4, 1e-2)}),
    ("AdamW", {"lr": 0.01, "caution": True}),
]


@pytest.fixture(autouse=True)
def _float64():
    with default_float64():
        yield


class Run:
    """A model and its optimizer. Every run starts from the same weights and sees the same batches."""

    def __init__(self, make, settings):
        torch.manual_seed(0)
        layers = torch.nn.Conv1d(2, 4, 3), torch.nn.Flatten(), torch.nn.LayerNorm(16), torch.nn.Linear(16, 3)
        self.model, self.settings = torch.nn.Sequential(*layers), settings
        groups = [
            {"params": [layers[0].weight], "weight_decay": 0.1},
            {"params": [layers[3].weight], "weight_decay": 0.3},
            {"params": [param for param in self.model.parameters() if param.dim() == 1], "weight_decay": 0.0},
        ]
        if "lr" in settings:  # prodigyopt takes only one rate
            groups[1]["lr"] = settings["lr"] / 2
        self.optimizer = make(groups, **settings)
        self.rates = [group["lr"] for group in groups]

    def set_mode(self, name):
        getattr(self.optimizer, name, lambda: None)()

    def train(self, steps):
        self.set_mode("train")
        for t in steps:
            inputs = torch.randn(8, 2, 6, generator=torch.Generator().manual_seed(t))
            for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate * (1 - t / 50)
            self.optimizer.zero_grad()
            (self.model(inputs) - inputs[:, 0, :3] - 1).square().mean().backward()
            self.optimizer.step()

    def check_against(self, other):
        for mode in ("train", "eval"):
            self.set_mode(mode)
            other.set_mode(mode)
            for ours, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
                assert_near(ours, theirs, 1e-9)
        if type(self.optimizer).__name__ in dict(LOADABLE):
            for ours, theirs in zip(self.optimizer.param_groups, other.optimizer.param_groups, strict=True):
                assert ours.keys() == theirs.keys()
                numbers = [key for key, value in theirs.items() if isinstance(value, int | float)]
                assert [ours[key] for key in numbers] == pytest.approx([theirs[key] for key in numbers], rel=1e-9)


@pytest.mark.parametrize(
    ("name", "settings"), SETTINGS, ids=lambda each: "-".join(each) if isinstance(each, dict) else each
)
def test_training_follows_the_authors_package(name, settings):
    ours, theirs = Run(getattr(stepfuse, name), settings), Run(AUTHORS[name], settings)
    for run in (ours, theirs):
        run.train(range(STEPS))
    ours.check_against(theirs)
    assert name != "Prodigy" or ours.optimizer.param_groups[0]["d"] > 2 * ours.optimizer.defaults["d0"]


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(("name", "settings"), LOADABLE, ids=dict(LOADABLE))
def test_the_authors_checkpoints_resume(name, settings, mode):
    ours, theirs = Run(getattr(stepfuse, name), settings), Run(AUTHORS[name], settings)
    theirs.train(range(7))
    theirs.set_mode(mode)
    saved = through_file(theirs.optimizer.state_dict())
    before = copy.deepcopy(saved["state"])
    ours.model.load_state_dict(theirs.model.state_dict())
    ours.optimizer.load_state_dict(saved)
    for run in (ours, theirs):
        run.train(range(7, STEPS))
    ours.check_against(theirs)
    torch.testing.assert_close(saved["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize("name", dict(LOADABLE))
def test_the_signature_is_the_authors(name):
    ours, theirs = (
        [(each.name, each.default) for each in inspect.signature(cls).parameters.values()]
        for cls in (getattr(stepfuse, name), AUTHORS[name])
    )
    assert ours[:-1] == theirs


def test_timms_adopt_resumes_with_its_settings():
    ours, theirs = Run(stepfuse.ADOPT, {"lr": 0.01}), Run(adopt, {"lr": 0.01, "decouple": True, "clip_exp": 0.1})
    theirs.train(range(3))
    ours.model.load_state_dict(theirs.model.state_dict())
    ours.optimizer.load_state_dict(theirs.optimizer.state_dict())
    for run in (ours, theirs):
        run.train(range(3, 6))
    ours.check_against(theirs)


@pytest.mark.parametrize("name", ["AdEMAMix", "Adan", "StableAdamW", "CAME"])
def test_checkpoints_that_would_be_misread_are_refused(name):
    ours, theirs = Run(getattr(stepfuse, name), {"lr": 0.01}), Run(AUTHORS[name], {"lr": 0.01})
    theirs.train(range(2))
    with refused(ours.optimizer, ValueError, "parameter 0 of group 0"):
        ours.optimizer.load_state_dict(theirs.optimizer.state_dict())


def test_a_sliced_prodigy_is_refused():
    params = make_params()
    with pytest.raises(ValueError, match=r"slice_p.*state_dtype"):
        stepfuse.Prodigy(params, slice_p=11)
    ours, theirs = stepfuse.Prodigy(params), prodigyopt.Prodigy(params, slice_p=11)
    step(theirs)
    with refused(ours, ValueError, "slice_p"):
        ours.load_state_dict(theirs.state_dict())
