"""max_grad_norm, clip_grad_norm_ and GradScaler."""

import math

import pytest
import torch
from torch.distributed.fsdp import FlatParameter

import stepfuse

from catalogue import BY_NAME, every_case, only
from harness import (
    SHAPES,
    Twins,
    assert_identical,
    assert_near,
    clones,
    make_params,
    random_grads,
    snapshot,
    sparse_rows,
    step,
    step_all,
    wide,
)


def total_norm(grads):
    return math.hypot(*(wide(grad.to_dense()).norm().item() for grad in grads if grad is not None))


@every_case
def test_max_grad_norm_equals_clipping_first(case, device):
    twins = Twins(case, make_params(case.shapes(SHAPES), device=device), max_grad_norm=2.0)
    assert twins.ours.grad_norm == 0
    for size in (1.0, 0.01, 5.0):
        grads = step(twins.ours, [grad * size for grad in random_grads(twins.params)])
        norm = total_norm(grads)
        twins.step_oracle([wide(grad) * min(1, 2 / (norm + 1e-6)) for grad in grads])
        assert twins.ours.grad_norm.item() == pytest.approx(norm, rel=1e-6)
    twins.check()
    assert twins.ours.skipped_steps == 0


@only("Adam", "LARS")
def test_the_norm_spans_groups_dtypes_and_sparse_gradients(case, device):
    params = [*make_params([(6, 5), (4, 3), (7,)], device=device), *make_params([(9,)], torch.float64, device)]

    def make(each, **options):
        return case.make([{"params": each[:1], "weight_decay": 0}, {"params": each[1:]}], **options)

    fused, plain = make(params, max_grad_norm=0.5), make(clones(params))
    grads = step(
        fused, [sparse_rows(params[0], [1, 4, 1, 1]), sparse_rows(params[1], []), None, torch.randn_like(params[3])]
    )
    assert fused.grad_norm.item() == pytest.approx(total_norm(grads), rel=1e-6)
    step(plain, [None if grad is None else grad * (0.5 / (total_norm(grads) + 1e-6)) for grad in grads])
    torch.testing.assert_close(snapshot(fused), snapshot(plain))


@every_case
def test_a_step_that_is_not_finite_never_happened(case, device):
    params = make_params([(4, 40), (3, 3)], torch.bfloat16, device)
    troubled, calm = (case.make(each, max_grad_norm=1.0, ema_decay=0.5) for each in (params, clones(params)))
    for bad in (math.inf, math.nan):
        grads = [sparse_rows(params[0], [1, 1]), torch.full_like(params[1], bad)]
        step(troubled, grads)
        assert not troubled.grad_norm.isfinite()
        step_all(troubled, calm)
        assert_identical(snapshot(troubled), snapshot(calm))
    assert (troubled.skipped_steps, calm.skipped_steps) == (2, 0)


def test_lars_takes_its_norms_in_the_clipping_sweep():
    assert "2 sweeps" in BY_NAME["LARS"].make(make_params(), max_grad_norm=1.0, maximize=True).explain()


@every_case
@pytest.mark.parametrize("fused", [True, None])
def test_grad_scaler_with_an_overflow_on_the_first_step(case, fused, device):
    params = make_params(case.shapes(SHAPES[:2]), device=device)
    scaled, plain = case.make(params, fused=fused), case.make(clones(params))
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    assert getattr(scaled, "_step_supports_amp_scaling", None) is fused
    for factor in (math.inf, 1.0, 1.0):
        grads = random_grads(params)
        scaled.zero_grad()
        scaler.scale(sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)) * factor).backward()
        scaler.step(scaled)
        scaler.update()
        if factor == 1:
            step(plain, grads)
    torch.testing.assert_close(snapshot(scaled), snapshot(plain))
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("unscale_first", [False, True])
def test_the_norm_is_that_of_unscaled_gradients(unscale_first, device):
    (param,) = make_params([(4,)], device=device)
    optimizer, scaler = stepfuse.SGD([param], lr=1.0, fused=True, max_grad_norm=1.0), torch.amp.GradScaler(device)
    before = param.detach().clone()
    scaler.scale(param.sum() * 3).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert optimizer.grad_norm == 6
    assert_near(param, before - 0.5, 1e-6)


@pytest.mark.parametrize(("max_norm", "norm_type"), [(0.5, 2), (1e3, 2), (0.5, 1), (0.5, math.inf)])
def test_clip_grad_norm_is_torchs_and_takes_sparse_gradients(max_norm, norm_type, device):
    params = make_params([(5, 67), (4, 6), (6, 3), (2,)], device=device)
    theirs = clones(params)
    grads = [torch.randn_like(params[0]), torch.randn(6, 4, device=device).t(), sparse_rows(params[2], [1, 5, 1]), None]
    for param, other, grad in zip(params, theirs, grads, strict=True):
        param.grad, other.grad = grad, None if grad is None else grad.to_dense().clone()
    norm = stepfuse.clip_grad_norm_(iter(params), max_norm, norm_type)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    torch.testing.assert_close([param.grad.to_dense() for param in params[:3]], [param.grad for param in theirs[:3]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
def test_clip_grad_norm_in_other_dtypes(dtype, device):
    (param,) = make_params([(50,)], dtype, device)
    (param.grad,) = random_grads([param])
    exact = wide(param.grad)
    assert stepfuse.clip_grad_norm_(param, 1.0).item() == pytest.approx(exact.norm().item(), rel=1e-6)
    assert_near(param.grad, exact / exact.norm(), max(torch.finfo(dtype).eps / 2, 1e-6))


def test_clip_grad_norm_scales_a_shared_gradient_once():
    params = make_params([(8,), (8,)])
    params[0].grad = params[1].grad = torch.ones(8)
    assert stepfuse.clip_grad_norm_(params, 2.0) == 4
    torch.testing.assert_close([param.grad for param in params], [torch.full((8,), 0.5)] * 2)


def test_clip_grad_norm_edge_cases(device):
    (param,) = make_params([(2,)], device=device)
    assert stepfuse.clip_grad_norm_([param], 1.0) == 0
    param.grad = torch.tensor([1.0, math.inf], device=device)
    with pytest.raises(RuntimeError, match="non-finite"):
        stepfuse.clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert param.grad.tolist() == [1, math.inf]
    with pytest.raises(ValueError, match="max_norm"):
        stepfuse.clip_grad_norm_(param, -1.0)
    with pytest.warns(UserWarning, match="empty generator"):
        stepfuse.clip_grad_norm_((each for each in []), 1.0)


def test_a_new_group_takes_the_limit_that_is_in_force():
    params = make_params()
    optimizer = stepfuse.Adam(params, max_grad_norm=1.0)
    optimizer.load_state_dict(stepfuse.Adam(params, max_grad_norm=0.5).state_dict())
    optimizer.add_param_group({"params": make_params()})
    assert optimizer.param_groups[1]["max_grad_norm"] == 0.5


def test_norms_of_the_original_fsdps_pieces_are_refused():
    piece = FlatParameter(torch.ones(4))
    for optimizer in (stepfuse.Adam([piece], max_grad_norm=1.0), stepfuse.LAMB([piece])):
        with pytest.raises(ValueError, match="use fully_shard"):
            step(optimizer)
    step(stepfuse.Adam([piece]))
    assert piece.ne(1).all()
