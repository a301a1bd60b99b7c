"""State that belongs to a group or to the optimizer, and sums over all tensors."""

import pytest
import torch

import stepfuse
from stepfuse import ops

from catalogue import BY_NAME, only
from harness import (
    assert_identical,
    assert_near,
    clones,
    make_params,
    params_of,
    refused,
    snapshot,
    step,
    step_all,
    wide,
)


class Logger(stepfuse.Optimizer):
    """Its weights depend on no total."""

    @staticmethod
    @ops.rule(seen=ops.PerOptimizer(), before=ops.PerOptimizer(), travelled=ops.PerGroup("lr"))
    def rule(p, g, state, hp):
        state.seen, state.before = state.seen + ops.grand_total("size", abs(g)), state.seen
        state.travelled = state.travelled + hp.lr
        return p - hp.lr * g


def numbers(optimizer):
    names = optimizer.rule.group_state
    return [{name: group[name] for name in names} for group in optimizer.state_dict()["param_groups"]]


def test_totals_span_groups_and_dtypes_and_every_group_advances(device):
    params = [torch.ones(2, 3, device=device), torch.ones(4, dtype=torch.bfloat16, device=device), torch.ones(1)]
    optimizer = Logger([{"params": [param], "lr": lr} for param, lr in zip(params, (1, 2, 4), strict=True)], {"lr": 0})
    for _ in range(2):
        step(optimizer, [-torch.ones_like(params[0]), torch.ones_like(params[1]), None])
    optimizer.add_param_group({"params": [torch.ones(1)], "lr": 0.5})
    assert numbers(optimizer) == [{"seen": 20.0, "before": 10.0, "travelled": each} for each in (3.0, 6.0, 12.0, 0.5)]
    assert {type(value) for group in numbers(optimizer) for value in group.values()} == {float}
    step(optimizer, [None] * 4)
    assert numbers(optimizer)[0] == {"seen": 20.0, "before": 20.0, "travelled": 4.0}


@only("AdamWScheduleFree", "Prodigy")
@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"fused": True}], ids=str)
def test_a_skipped_step_changes_none_of_it(case, option, device):
    optimizer = case.make(make_params([(3, 4)], device=device), **option)
    step(optimizer)
    before = numbers(optimizer), snapshot(optimizer)
    if "fused" in option:
        optimizer.grad_scale, optimizer.found_inf = torch.ones((), device=device), torch.ones((), device=device)
    step(optimizer, [torch.full((3, 4), torch.inf, device=device)])
    assert_identical((numbers(optimizer), snapshot(optimizer)), before)
    assert before[0][0]["k"] == 1


def test_it_follows_its_inputs_to_a_device_and_is_written_in_place_there():
    """A meta tensor raises if it is read, as a GPU would wait."""
    groups = [{"params": [param], "lr": 0.5} for param in make_params([(3, 4), (2,)], device="meta")]
    optimizer = Logger(groups, {"lr": 0.5})
    for group in groups:
        group["lr"] = torch.empty((), device="meta")
    step(optimizer)
    first = [group[name] for group in groups for name in ("seen", "travelled")]
    step(optimizer)
    now = [group[name] for group in groups for name in ("seen", "travelled")]
    assert all(a is b and a.is_meta for a, b in zip(first, now, strict=True))
    assert first[0] is first[2] and first[1] is not first[3]


def test_torchs_operations_advance_it_as_pythons_do():
    weights = make_params(dtype=torch.float64)
    on_host = BY_NAME["Prodigy"].make([{"params": [each]} for each in clones(weights)], d_coef=100.0)
    groups = [{"params": [each.detach().clone()]} for each in weights]
    in_torch = BY_NAME["Prodigy"].make(groups, d_coef=100.0, differentiable=True, lr=torch.tensor(1.0))
    step_all(on_host, in_torch, steps=5)
    assert isinstance(in_torch.param_groups[1]["d"], torch.Tensor) and numbers(on_host)[0]["d"] > 0.01
    torch.testing.assert_close(numbers(in_torch), numbers(on_host), rtol=1e-9, atol=0)


def test_a_value_that_is_no_number_is_refused():
    optimizer = stepfuse.Prodigy(make_params())
    saved = optimizer.state_dict()
    saved["param_groups"][0]["d"] = None
    with refused(optimizer, ValueError, "d is state that a group holds"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["d"] == 1e-6


def test_a_checkpoint_without_it_is_refused():
    step(optimizer := stepfuse.SGDScheduleFree(make_params()))
    saved = optimizer.state_dict()
    del saved["param_groups"][0]["weight_sum"]
    with refused(optimizer, ValueError, "group 0: the checkpoint has no 'weight_sum'"):
        optimizer.load_state_dict(saved)


def test_step_in_backward_refuses_totals():
    with pytest.raises(RuntimeError, match="cannot run Prodigy: it needs a sum over all parameters"):
        stepfuse.Prodigy(make_params()).step_in_backward()


def test_prodigy_waits_for_a_gradient_and_leaves_a_group_without_a_rate_out():
    params, (frozen,) = make_params(), make_params([(3,)])
    settings = {"weight_decay": 0.5, "d0": 0.01, "d_coef": 100.0, "safeguard_warmup": True}
    both = stepfuse.Prodigy([{"params": [frozen], "lr": 0.0}, {"params": params}], **settings)
    alone, before, start = stepfuse.Prodigy(clones(params), **settings), numbers(both), wide(frozen)
    step(both, [torch.zeros_like(param) for param in params_of(both)])
    assert numbers(both) == before
    assert_identical(params, params_of(alone))
    for _ in range(4):
        step(alone, step(both)[1:])
    assert_identical(params, params_of(alone))
    assert_near(frozen, start, 0)
    assert numbers(both) == numbers(alone) * 2 and numbers(both)[0]["d"] > 0.01
