"""`caution` and `cautious_decay`, against their definitions applied to each rule's plain step."""

import copy

import pytest
import torch

import stepfuse
from stepfuse import ops
from stepfuse.graph.nodes import walk

from catalogue import BY_NAME, every_case, only
from harness import (
    assert_identical,
    assert_near,
    make_params,
    params_of,
    programs_of,
    sparse_rows,
    step,
    step_all,
    wide,
)

BOTH = {"caution": True, "cautious_decay": True}
DECOUPLED = ("AdamW", "SparseAdam", "Lion", "Adafactor", "Muon", "AdEMAMix", "CAME")


def decay_of(case, optimizer):
    """The share of the weight that decoupled decay is about to take."""
    group, state = optimizer.param_groups[0], optimizer.state[params_of(optimizer)[0]]
    if case.name == "ASGD":
        return group["lambd"] * state["eta"].item()
    share = group["lr"] * group.get("weight_decay", 0)
    shares = dict.fromkeys(DECOUPLED, share) | {"LAMB": share, "Adan": share / (1 + share)}
    return share * group["d"] if case.name == "Prodigy" else shares.get(case.name, 0)


def check_one_step(case, options, device):
    # These two scale their decay by a figure of the step's own.
    settings = {"LAMB": {"adapt": False}, "StableAdamW": {"weight_decay": 0}}.get(case.name, {})
    if "ScheduleFree" in case.name:
        settings = {"weight_decay": 0}  # its decay goes into z too, and has a test of its own
    plain = case.make(make_params([(6, 11)], torch.float64, device), **settings)
    step_all(plain, steps=3)
    cautious, decay, w = copy.deepcopy(plain), decay_of(case, plain), wide(params_of(plain)[0])
    cautious.param_groups[0].update(options)
    (g,) = step(cautious, step(plain))
    u = w * (1 - decay) - wide(params_of(plain)[0])
    if options.get("caution"):
        mask = (u * wide(g) > 0).double()
        u = u * mask / mask.mean().clamp(min=1e-3)
    decays = u * w >= 0 if options.get("cautious_decay") else 1
    assert_near(params_of(cautious)[0], w - u - decay * w * decays, 1e-11)
    torch.testing.assert_close(cautious.state_dict()["state"], plain.state_dict()["state"], rtol=1e-11, atol=1e-14)


@every_case
def test_every_rule_follows_the_definitions(case):
    check_one_step(case, BOTH, "cpu")


@pytest.mark.parametrize("option", BOTH)
def test_each_option_alone(option, device):
    check_one_step(BY_NAME["AdamW"], {option: True}, device)


@pytest.mark.parametrize("option", BOTH)
def test_a_step_too_small_to_change_the_weight_still_decides_the_mask(option):
    param = torch.nn.Parameter(torch.tensor([1e6, 0.0]))
    optimizer = stepfuse.Lion([param], lr=1e-3, weight_decay=100, **{option: True})
    step(optimizer, [torch.tensor([-1e-30, -1e-30])])
    assert param.tolist() == pytest.approx([9e5 if option == "caution" else 1e6, 1e-3])


def test_a_rule_that_hides_its_step_is_masked_by_the_difference():
    class Clamped(stepfuse.Optimizer):
        rule = ops.rule()(lambda p, g, state, hp: ops.clamp(p - hp.lr * g, -1, 1))

    param = torch.nn.Parameter(torch.tensor([3.0, 0.0]))
    step(Clamped([param], {"lr": 0.25}, caution=True), [torch.tensor([-1.0, 1.0])])
    assert param.tolist() == [3.0, -0.5]


def test_a_rule_that_reads_the_option_applies_it_itself():
    class Own(stepfuse.Optimizer):
        rule = ops.rule()(lambda p, g, state, hp: p - hp.lr * (abs(g) if hp.caution else g))

    param = torch.nn.Parameter(torch.zeros(2))
    step(Own([param], {"lr": 1.0, "caution": True}), [torch.tensor([-1.0, 1.0])])
    assert param.tolist() == [-1.0, -1.0]


@only("ADOPT", "StableAdamW", "LAMB", "SGDScheduleFree", "AdamWScheduleFree")
def test_cautious_decay_spares_the_weights_that_grow(case):
    settings = {"ADOPT": {"decouple": True}, "LAMB": {"adapt": False}}.get(case.name, {})
    weights = []
    for decay, cautious in ((0.5, True), (0.5, False), (0, False)):
        param = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
        optimizer = case.make([param], weight_decay=decay, cautious_decay=cautious, **settings)
        for _ in range(3):
            step(optimizer, [param.new_tensor([1.0, -1.0])])
        weights.append(param.tolist())
    ours, decayed, undecayed = weights
    assert ours == pytest.approx([decayed[0], undecayed[1]], rel=1e-12)
    assert all(a < b - 1e-3 for a, b in zip(decayed, undecayed, strict=True))


def test_cautious_decay_leaves_sparse_steps_lazy():
    (table,) = make_params([(4, 3)])
    before = table.detach().clone()
    step(stepfuse.AdamW([table], cautious_decay=True), [sparse_rows(table, [0])])
    assert_identical(table[1:].detach(), before[1:])


def test_the_mask_of_adam_is_counted_without_the_second_moment():
    optimizer = stepfuse.AdamW(make_params(), caution=True)
    (program,) = programs_of(optimizer)
    assert program.sweeps == 2
    assert {each.attr for each in walk(program.reductions) if each.op == "load"} == {"<grad>", "exp_avg", "step"}
