import copy
import pickle

import pytest
import torch

import stepfuse

from catalogue import BY_NAME, every_case, halving, only, torch_cases
from harness import (
    SHAPES,
    assert_identical,
    assert_near,
    clones,
    make_params,
    params_of,
    random_grads,
    refused,
    snapshot,
    step,
    step_all,
    through_file,
)


@every_case
def test_resuming_is_exact(case, device):
    params = make_params(case.shapes(SHAPES), device=device)
    original = case.make(params)
    step_all(original, steps=2)
    resumed = case.cls(clones(params), **case.needs)
    resumed.load_state_dict(through_file(original.state_dict()))
    step_all(original, resumed, steps=2)
    assert_identical(snapshot(resumed), snapshot(original))


@torch_cases
@pytest.mark.parametrize("to_torch", [False, True])
def test_checkpoints_travel_to_and_from_torch(case, to_torch, native_products):
    params = make_params([(5, 6), (3, 4)])
    classes = (case.cls, case.namesake) if to_torch else (case.namesake, case.cls)

    def grads():
        return [grad.to_sparse() if case.name == "SparseAdam" else grad for grad in random_grads(params)]

    first = classes[0](params, **case.settings)
    step(first, grads())
    second = classes[1](clones(params))
    second.load_state_dict(through_file(first.state_dict()))
    for _ in range(2):
        step(second, step(first, grads()))
    assert_near(params_of(second)[0], params[0], 1e-3 if case.name == "Muon" else 5e-6)  # torch's Muon is bfloat16
    ours, theirs = (each.state_dict()["state"][0] for each in ((first, second) if to_torch else (second, first)))
    keys = theirs.keys() - {"step"} if case.name == "SGD" else theirs  # torch's SGD has no count to advance
    torch.testing.assert_close(*({key: each[key] for key in keys} for each in (ours, theirs)))


@every_case
def test_resuming_into_another_layout(case):
    params = make_params([(4, 3, 2, 5)])
    original = case.make(params)
    step(original)
    resumed = case.make([torch.nn.Parameter(params[0].detach().contiguous(memory_format=torch.channels_last))])
    resumed.load_state_dict(original.state_dict())
    step_all(original, resumed, steps=2)
    torch.testing.assert_close(snapshot(resumed), snapshot(original))


@every_case
def test_a_load_shares_no_memory(case):
    params = make_params([(4, 5)])
    a, b = case.make(params), case.make(clones(params))
    step(a)
    b.load_state_dict(a.state_dict())
    before = snapshot(a)
    step(b)
    assert_identical(snapshot(a), before)


@every_case
def test_a_bad_checkpoint_changes_nothing(case):
    optimizer = case.make(make_params([(2, 4), (8, 8)]))
    step(optimizer)
    small = case.make(make_params([(2, 4), (2, 4)]), lr=0.123)
    step(small)
    with refused(optimizer, ValueError, "parameter 1 of group 0: state .* has shape"):
        optimizer.load_state_dict(small.state_dict())
    with refused(optimizer, ValueError, "doesn't match the size"):
        optimizer.load_state_dict(case.make(make_params([(2, 4)])).state_dict())
    with refused(optimizer, ValueError, "'state' and 'param_groups'"):
        optimizer.load_state_dict(torch.nn.Linear(1, 1).state_dict())
    foreign = BY_NAME["Adamax" if case.name == "Rprop" else "Rprop"].make(clones(params_of(optimizer)))
    step(foreign)
    with refused(optimizer, ValueError, "from another optimizer"):
        optimizer.load_state_dict(foreign.state_dict())
    assert optimizer.param_groups[0]["lr"] == optimizer.defaults["lr"]


@every_case
def test_old_checkpoints_load(case):
    params = make_params([(4, 5)])
    original = case.make(params)
    step(original)
    saved = copy.deepcopy(original.state_dict())
    saved["param_groups"] = [
        {key: saved["param_groups"][0][key] for key in ("params", "lr", *case.cls.rule.group_state)}
    ]
    saved["state"][0] = {
        key: value.item() if torch.is_tensor(value) and not value.dim() else value
        for key, value in saved["state"][0].items()
    }
    resumed = case.make(clones(params))
    resumed.load_state_dict(saved)
    step_all(original, resumed)
    assert_identical(snapshot(resumed), snapshot(original))


@only("Adadelta", "SGD", "LARS")
def test_a_checkpoint_without_counts_loads(case):
    params = make_params()
    original, resumed = case.make(params), case.make(copies := clones(params))
    step_all(original, resumed)
    saved = copy.deepcopy(original.state_dict())
    for state in saved["state"].values():
        del state["step"]
    resumed.load_state_dict(saved)
    step_all(original, resumed)
    assert_identical(copies, params)


def test_a_count_that_the_rule_needs_is_required():
    optimizer = stepfuse.Adam(make_params())
    step(optimizer)
    saved = optimizer.state_dict()
    del saved["state"][1]["step"]
    with refused(optimizer, ValueError, "parameter 1 of group 0: the checkpoint has no 'step'"):
        optimizer.load_state_dict(saved)


def test_an_empty_momentum_buffer_is_a_fresh_one():
    params = make_params([(3,)])
    old, fresh = (BY_NAME["SGD"].make(each) for each in (params, clones(params)))
    old.load_state_dict(old.state_dict() | {"state": {0: {"momentum_buffer": None}}})
    step_all(old, fresh)
    assert_identical(snapshot(old), snapshot(fresh))


@every_case
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["deepcopy", "pickle"]
)
def test_copies_are_independent_and_equal(case, duplicate):
    original = case.make(make_params(case.shapes(SHAPES)))
    step(original)
    twin, before = duplicate(original), snapshot(original)
    grads = step(twin)
    assert_identical(snapshot(original), before)
    step(original, grads)
    assert_identical(snapshot(twin), snapshot(original))
    assert twin.defaults == original.defaults


def test_a_decay_function_survives_copies_and_stays_out_of_checkpoints():
    original = stepfuse.NAdam(make_params(), decay=lambda beta1, t: halving(beta1, t))
    step(original)
    twin, resumed = copy.deepcopy(original), stepfuse.NAdam(clones(params_of(original)), decay=halving)
    resumed.load_state_dict(through_file(original.state_dict()))
    step_all(original, twin, resumed)
    assert_identical(snapshot(twin), snapshot(original))
    assert_identical(snapshot(resumed), snapshot(original))
    assert "cpu, fused" in resumed.explain()


def test_checkpoint_hooks_run():
    optimizer, calls = stepfuse.Adam(make_params()), []
    optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"extra": 1})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: calls.append(saved["extra"]))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [1, "loaded"]
