"""Steps under torch's tracers and transforms."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import stepfuse

from catalogue import CASES, only, over
from harness import (
    assert_identical,
    assert_near,
    clones,
    make_params,
    random_grads,
    snapshot,
    sparse_rows,
    step,
    step_all,
)


@over([case for case in CASES if case.name != "SOAP"])
def test_a_trace_records_the_update(case):
    params = make_params([(3, 4)])
    traced, plain = case.make(params), case.make(copies := clones(params))
    step_all(traced, plain)
    grads = step(plain)
    graph = make_fx(lambda grad: step(traced, [grad])[0])(*grads)
    assert_near(params[0], copies[0], 5e-6)
    with torch.no_grad():
        graph(*random_grads(params))
    assert (params[0] - copies[0]).abs().max() > 1e-7
    step(traced)
    assert "cpu, fused" in traced.explain()


def test_a_rule_that_decides_in_python_refuses_a_trace():
    optimizer = stepfuse.SOAP(params := make_params([(3, 4)]))
    with pytest.raises(ValueError, match="a tracer cannot record"):
        make_fx(lambda grad: step(optimizer, [grad])[0])(*random_grads(params))


def test_a_trace_with_fake_tensors_leaves_no_state_behind():
    params = make_params()
    traced, plain = stepfuse.Adam(params), stepfuse.Adam(clones(params))

    def train(x):
        sum((param * x).sum() for param in params).backward()
        traced.step()
        traced.zero_grad()

    make_fx(train, tracing_mode="fake", _allow_non_fake_inputs=True)(torch.ones(()))
    step_all(traced, plain)
    assert_identical(snapshot(traced), snapshot(plain))


@only("SGD", "Adam", "RMSprop")
def test_vmap_steps_each_of_the_batch(case):
    def stepped(weight, grad):
        optimizer = case.make([weight := weight.clone()])
        for _ in range(2):
            step(optimizer, [grad])
        return weight

    weights, grads = torch.randn(2, 3, 5)
    assert_near(torch.vmap(stepped)(weights, grads), torch.stack(list(map(stepped, weights, grads))), 5e-6)


def test_tangents_follow_the_step():
    with forward_ad.dual_level():
        weight = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        step(stepfuse.SGD([weight], lr=0.5, weight_decay=1.0), [torch.zeros(2)])
        assert forward_ad.unpack_dual(weight).tangent.tolist() == [0.5, 0.5]


def test_explain_remembers_the_gradients_when_the_kernel_changes():
    optimizer = stepfuse.SparseAdam(params := make_params([(4, 3)]))
    step(optimizer, [sparse_rows(params[0], [1])])
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = 0.0
    assert "takes: sparse gradients" in optimizer.explain()
