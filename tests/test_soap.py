"""What is particular to SOAP, and the shaped state that it is written with."""

import math

import pytest
import pytorch_optimizer
import torch

import stepfuse
from stepfuse import ops
from stepfuse.backends.cpu import products
from stepfuse.backends.cpu.runner import CpuRunner
from stepfuse.optimizers import soap_bases

from catalogue import BY_NAME
from harness import (
    Twins,
    assert_identical,
    assert_near,
    clones,
    make_params,
    random_grads,
    refused,
    snapshot,
    step,
    step_all,
)

SOAP = BY_NAME["SOAP"]


def test_it_moves_as_pytorch_optimizers():
    params = make_params([(12, 12), (12, 12), (6, 5, 3, 3), (9,)], torch.float64)
    starts, theirs = clones(params), clones(params)
    step_all(*(cls(each) for cls, each in ((stepfuse.SOAP, params), (pytorch_optimizer.SOAP, theirs))), steps=25)
    for ours, other, start in zip(params, theirs, starts, strict=True):
        assert_near(ours - start, other - start, 1e-4)  # its QR is in float32


def test_tensors_at_different_steps_and_sides_over_the_limit(device):
    params = make_params([(6, 6)] * 3 + [(4, 30), (30, 4), (4, 30, 5), (30, 30), (1, 30)], torch.float64, device)
    twins = Twins(SOAP, params, {"precondition_frequency": 2, "max_precond_dim": 6, "lr": 0.1})
    for missing in (0, 1, 1, None, 3, None):
        twins.step([None if at == missing else grad for at, grad in enumerate(random_grads(params))])
    twins.check(1e-9)
    assert [twins.ours.state[param]["bases"].numel() for param in params[2:]] == [72, 16, 16, 41, 0, 0]


def test_a_rotated_vector_moves_as_a_column_does():
    vector, column = (torch.nn.Parameter(torch.zeros(shape)) for shape in ((5,), (5, 1)))
    optimizer = stepfuse.SOAP([vector, column], precondition_1d=True, precondition_frequency=2)
    for grad in torch.randn(6, 5):
        step(optimizer, [grad, grad[:, None].clone()])
    assert vector.all()
    assert_identical(vector, column[:, 0])


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-20, 1.0, 1e17])
def test_gradients_of_low_rank_and_any_size_give_finite_steps(scale):
    params = make_params([(8, 40), (40, 8), (4, 3, 2, 2)])
    optimizer = stepfuse.SOAP(params, precondition_frequency=2)
    for turn in range(8):
        step(optimizer, [torch.full_like(param, scale * (turn % 3)) for param in params])
    weights, states = snapshot(optimizer)
    assert all(each.isfinite().all() for each in (*weights, *(v for state in states.values() for v in state.values())))
    basis = states[0]["bases"][64:].view(40, 40)
    assert_near(basis.T @ basis, torch.eye(40), 1e-5)


def test_a_nan_spreads_as_in_adam_without_an_error():
    params = make_params([(4, 4), (4, 4)])
    optimizer = stepfuse.SOAP(params, precondition_frequency=1)
    for _ in range(3):
        step(optimizer, [torch.full((4, 4), math.nan), torch.randn(4, 4)])
    assert params[0].isnan().all()
    assert params[1].isfinite().all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 64), (64, 2), (17, 67), (128, 65), (129, 3), (5,), (4, 3, 2, 5)])
def test_native_products_equal_torchs(shape, monkeypatch):
    monkeypatch.setattr(products, "_HAS_REGISTERS", True)
    g, (grams, bases) = torch.randn(3, *shape), torch.randn(2, 3, *soap_bases.packed_shape(shape, 200))
    results = []
    for dtype in (torch.float32, torch.float64):  # the second is left to torch
        stacks = [each.to(dtype, copy=True) for each in (g, g, g, grams, bases)]
        rotated, _, _, new_grams, _ = soap_bases.into_bases(*stacks, 0.75, 200, False, False)
        results.append((rotated, new_grams, soap_bases.out_of_bases(rotated, stacks[-1], 200)[0]))
    for native, exact in zip(*results, strict=True):
        assert_near(native, exact, 5e-6)
    chain = products._chain(soap_bases._rotated, (g.shape, bases.shape), (200,))
    assert chain.is_native == (len(shape) < 3 and 1 < max(shape) <= 128)


def test_ctrl_c_in_the_writing_kernel_leaves_moments_and_bases_in_step(monkeypatch):
    params, launch = make_params([(4, 4)]), CpuRunner.launch
    interrupted, plain = (stepfuse.SOAP(each, precondition_frequency=1) for each in (params, clones(params)))
    step_all(interrupted, plain, steps=2)
    grads = step(plain)

    def launch_then_raise(runner, stages, shared):
        launch(runner, stages, shared)
        if runner.program.writing.start in stages:
            raise KeyboardInterrupt

    monkeypatch.setattr(CpuRunner, "launch", launch_then_raise)
    with pytest.raises(KeyboardInterrupt):
        step(interrupted, grads)
    assert_identical(snapshot(interrupted), snapshot(plain))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_keep_their_bases_in_float32(dtype):
    params = [torch.nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in ((6, 6), (4, 3, 2, 2))]
    twins = Twins(SOAP, params, {"precondition_frequency": 2, "eps": 0.1})
    twins.step(steps=5)
    twins.check(2**-6)
    assert {twins.ours.state[params[0]][key].dtype for key in ("grams", "bases")} == {torch.float32}


@pytest.mark.parametrize(
    "settings", [{"shampoo_beta": 1}, {"precondition_frequency": 0}, {"max_precond_dim": 2.5}, {"differentiable": True}]
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        stepfuse.SOAP(make_params(), **settings)


def test_another_limit_does_not_fit_the_state():
    optimizer = stepfuse.SOAP(make_params([(4, 6)]))
    step(optimizer)
    optimizer.param_groups[0]["max_precond_dim"] = 5
    with refused(optimizer, ValueError, r"parameter 0 .*'grams' has shape \(52,\), but needs \(16,\)"):
        step(optimizer)


def optimizer_of(update, params, **defaults):
    rule = ops.rule(step=ops.Count(), sums=ops.Shaped(lambda shape, rank: (rank, shape[1])))(update)
    return type("Custom", (stepfuse.Optimizer,), {"rule": rule})(params, {"rank": 2, **defaults})


def adding_rows(function):
    def update(p, g, state, hp):
        u, state.sums = ops.whole(function, g, state.sums, hp.rank, state.step)
        return p - u

    return update


def test_shaped_state_is_stored_only_by_a_step_that_happens(device):
    calls = []

    def add_rows(g, sums, rank, count):
        sums += g[:, :rank]
        calls.append((len(g), rank, count))
        if g.max() > 100:
            raise OverflowError("too large")
        return g, sums

    params = make_params([(3, 4), (3, 4), (5, 4)], device=device)
    optimizer = optimizer_of(adding_rows(add_rows), params, max_grad_norm=1e6)
    grads = step(optimizer)
    assert calls == [(2, 2, 1), (1, 2, 1)]
    assert_identical([optimizer.state[param]["sums"] for param in params], [grad[:2] for grad in grads])
    before = snapshot(optimizer)
    step(optimizer, [grad * math.inf for grad in grads])
    assert len(calls) == 2
    assert_identical(snapshot(optimizer), before)
    with refused(optimizer, OverflowError, "too large"):
        step(optimizer, [*grads[:2], grads[2] + 200])


@pytest.mark.parametrize(
    ("update", "error", "match"),
    [
        (lambda p, g, state, hp: p - state.sums * g, ops.RuleError, "give it to ops.whole"),
        (lambda p, g, state, hp: setattr(state, "sums", g), ops.RuleError, "what ops.whole returns"),
        (lambda p, g, state, hp: ops.whole(torch.neg, state.sums), ops.RuleError, "one number per element"),
        (lambda p, g, state, hp: ops.whole(torch.mul, g, ops.norm(g)), ops.RuleError, "only constants"),
        (adding_rows(lambda g, sums, *_: g), ValueError, "must return 2 results"),
        (adding_rows(lambda g, sums, *_: (g, g)), ValueError, r"keep the shape \(1, 2, 4\)"),
    ],
)
def test_mistakes_with_shaped_state(update, error, match):
    optimizer = optimizer_of(update, make_params([(3, 4)]))
    with refused(optimizer, error, match):
        step(optimizer)


def test_a_parameter_for_which_state_has_no_shape_is_named():
    optimizer = optimizer_of(adding_rows(print), make_params([(3, 4), (3,)]))
    with refused(optimizer, ValueError, r"parameter 1 of group 0: state 'sums' has no shape for .*\(3,\)"):
        step(optimizer)
