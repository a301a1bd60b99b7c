"""timm's Lamb, its checkpoints and its registry."""

import copy
import re

import pytest
import torch

import stepfuse

from harness import ROOT, assert_near, clones, make_params, params_of, refused, step, step_all, through_file


def two_groups(params, **undecayed):
    return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0, **undecayed}]


def assert_same_weights(ours, theirs):
    for a, b in zip(params_of(ours), params_of(theirs), strict=True):
        assert_near(a, b, 1e-7)  # our clipping adds 1e-6 to the norm, as torch's does


@pytest.mark.parametrize("trust_clip", [False, True])
def test_the_documented_settings_give_timms_lamb(timm_optim, trust_clip):
    params = make_params(dtype=torch.float64)
    theirs = timm_optim.Lamb(two_groups(clones(params)), lr=0.05, trust_clip=trust_clip)
    settings = dict(lr=0.05, weight_decay=0.01, max_grad_norm=1.0, trust_clip=trust_clip)
    ours = stepfuse.LAMB(two_groups(params, adapt=False), **settings)
    step_all(ours, theirs, steps=5)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("settings", [{}, {"trust_clip": True}, {"always_adapt": True, "max_grad_norm": None}], ids=str)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_timms_checkpoints_load(timm_optim, settings, steps_before):
    theirs = timm_optim.Lamb(two_groups(make_params(dtype=torch.float64)), lr=0.05, **settings)
    step_all(theirs, steps=steps_before)
    ours, saved = stepfuse.LAMB(two_groups(clones(params_of(theirs)))), through_file(theirs.state_dict())
    untouched = repr(saved)
    ours.load_state_dict(saved)
    assert repr(saved) == untouched
    step_all(ours, theirs, steps=2)
    resumed = copy.deepcopy(ours)
    resumed.load_state_dict(ours.state_dict())
    step_all(resumed, theirs, steps=2)
    assert_same_weights(resumed, theirs)


@pytest.mark.parametrize(
    "variant", [{"bias_correction": False}, {"grad_averaging": False}, {"decoupled_decay": True}, {"caution": True}]
)
def test_timms_other_variants_are_refused(timm_optim, variant):
    theirs, ours = timm_optim.Lamb(make_params(), **variant), stepfuse.LAMB(make_params())
    step(theirs)
    with refused(ours, ValueError, next(iter(variant))):
        ours.load_state_dict(theirs.state_dict())


def test_the_recipe_for_the_registry(timm_optim):
    (recipe,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "frameworks.md").read_text(), re.S)
    names = {"stepfuse": stepfuse, "model": torch.nn.Linear(4, 2)}
    exec(recipe, names)
    assert type(names["optimizer"]) is stepfuse.AdamW
    groups = names["optimizer"].param_groups
    assert [(group["weight_decay"], group["ema_decay"]) for group in groups] == [(0, 0.99), (0.05, 0.99)]
