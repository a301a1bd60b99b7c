"""16-bit weights and narrow state."""

import itertools
import math
from pathlib import Path

import pytest
import torch

import stepfuse

from catalogue import BY_NAME, elementwise_cases, every_case, only
from harness import (
    Twins,
    assert_identical,
    assert_near,
    clones,
    make_params,
    params_of,
    random_grads,
    refused,
    snapshot,
    sparse_rows,
    step,
    step_all,
    through_file,
    wide,
)

BF16, F16 = torch.bfloat16, torch.float16
FORMATS = {
    "float32": (torch.float32, {}),
    "float32-int8": (torch.float32, {"state_dtype": torch.int8}),
    "float64-bfloat16": (torch.float64, {"state_dtype": BF16}),
    "bfloat16": (BF16, {}),
    "bfloat16-float32": (BF16, {"state_dtype": torch.float32}),
    "bfloat16-int8-24": (BF16, {"state_dtype": torch.int8, "master_bits": 24}),
    "bfloat16-int8-16": (BF16, {"state_dtype": torch.int8, "master_bits": 16}),
    "float16": (F16, {}),
    "float16-bfloat16-24": (F16, {"state_dtype": BF16, "master_bits": 24}),
    "float16-16": (F16, {"master_bits": 16}),
}
SHAPES = [(3, 300), (7,), (2, 4, 3, 3)]
MOMENTS = ("exp_avg", "exp_avg_sq")
FIXTURES = Path(__file__).parent / "checkpoints"
every_format = pytest.mark.parametrize("name", FORMATS)


def make(name, device="cpu", case=BY_NAME["AdamW"], shapes=SHAPES, **settings):
    dtype, options = FORMATS[name]
    return case.make(make_params(shapes, dtype, device), **options, **settings)


def master(optimizer, param):
    """The formula of docs/precision.md, stated apart from the code under test."""
    weight, remainder = wide(param), optimizer.state[param].get("master_remainder")
    if remainder is None:
        return weight
    info = torch.finfo(param.dtype)
    spacing = 2 ** weight.abs().clamp(min=info.tiny).log2().floor() * info.eps
    low = wide(optimizer.state[param].get("master_remainder_low", 0))
    return weight + (wide(remainder) + low / 256) * spacing / 256


def decoded(state, key):
    if key in state and torch.is_tensor(state[key]):
        return wide(state[key])
    codes = state[key + "_codes"]
    exponent, mantissa = wide(codes).abs() // 16, wide(codes).abs() % 16
    units = (wide(codes).sign() * (2**exponent * (1 + mantissa / 16) - 1)).flatten(1)
    scales = wide(state[key + "_scales"]).repeat_interleave(256, 1)[:, : units.shape[1]]
    return (scales * units / (247 if codes.dtype is torch.int8 else 63487)).view(codes.shape)


@every_format
def test_small_updates_add_up(name, device):
    dtype, options = FORMATS[name]
    param = torch.nn.Parameter(torch.ones(8, 256, dtype=dtype, device=device))
    optimizer = stepfuse.AdamW([param], lr=1e-3, weight_decay=0, **options)
    for _ in range(50):
        step(optimizer, [torch.ones_like(param)])
    assert master(optimizer, param).mean().item() == pytest.approx(0.95, abs=1e-3)
    assert wide(param).mean().item() == pytest.approx(0.95, abs=2e-3)


@pytest.mark.parametrize("name", ["bfloat16", "float32-int8"])
def test_the_second_moment_decays_and_never_reaches_zero(name):
    optimizer = make(name, shapes=[(64, 256)])
    (param,) = params_of(optimizer)
    grad = torch.randn_like(param)
    grad[0, 0] = 1e-12
    step(optimizer, [grad])
    for _ in range(500):
        step(optimizer, [torch.zeros_like(param)])
    second = decoded(optimizer.state[param], "exp_avg_sq")
    assert second.mean().item() == pytest.approx(1e-3 * 0.999**500 * wide(grad).square().mean().item(), rel=0.01)
    assert second[grad != 0].gt(0).all()


@pytest.mark.parametrize("value", [0.0, 1e-3])
def test_float16_adam_stays_finite_and_close(value, device):
    twins = Twins(BY_NAME["Adam"], make_params([(40,)], F16, device), {})
    twins.step([torch.full_like(twins.params[0], value)], steps=5)
    assert_near(master(twins.ours, twins.params[0]), twins.wide_params[0], 1e-6)


@every_case
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_with_float32_state_the_master_weights_are_float32s(case, dtype, device):
    twins = Twins(case, make_params([(5, 67)], dtype, device), state_dtype=torch.float32)
    twins.step(steps=3)
    (param,), (exact,) = twins.params, twins.wide_params
    assert_near(master(twins.ours, param), exact, 5e-6)
    assert (wide(param) - exact).abs().le(exact.abs() * torch.finfo(dtype).eps / 2 + 5e-6).all()


@elementwise_cases
@pytest.mark.parametrize(("state_dtype", "unit"), [(BF16, 2**-8), (torch.int8, 2**-5)])
def test_narrow_state_tracks_the_oracle(case, state_dtype, unit, device):
    """`unit` is the format's relative spacing at a typical value. The error stays within a few of them."""
    twins = Twins(case, make_params([(6, 300)], BF16, device), state_dtype=state_dtype, master_bits=32)
    start = wide(twins.params[0])
    twins.step(steps=6)
    moved, exact = master(twins.ours, twins.params[0]) - start, wide(twins.wide_params[0]) - start
    # Rules that take a sign turn a few small errors into whole steps, so the median stands for the rest.
    assert (moved - exact).abs().median() <= 2 * unit * exact.abs().median()
    assert moved.norm() / exact.norm() == pytest.approx(1, abs=unit)


@every_format
@pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=pytest.mark.triton), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_back_ends_round_alike(name, backend, use_backend):
    """They share their random bits, so they differ only where a last float32 bit tips a rounding."""
    results = []
    for each in ("cpu", backend):
        torch.manual_seed(0)
        optimizer = make(name, use_backend(each), lr=0.25)
        params = params_of(optimizer)
        start = wide(params[0])
        step(optimizer)
        step(optimizer, [sparse_rows(params[0], [2, 0, 2]), None, None])
        results.append(
            [
                wide(tensor)
                for param in params
                for key, tensor in [("", param), *optimizer.state[param].items()]
                if tensor.itemsize < 4 and "remainder" not in key
            ]
        )
        results[-1].append(master(optimizer, params[0]) - start)
    ours, theirs = results[1].pop(), results[0].pop()
    assert theirs.abs().median() > 0.1
    assert (ours - theirs).abs().gt(2**-10).sum() <= ours.numel() // 100
    for ours, theirs in zip(*results, strict=True):
        assert ours.ne(theirs).sum() <= 1 + ours.numel() // 100


@every_format
def test_eager_rounding_has_the_kernels_distribution(name, use_backend):
    """Its random bits are its own. All rows are equal, so each column is a sample of one number's roundings."""
    (dtype, options), rows, samples = FORMATS[name], 4096, []
    weight, *grads = (each.repeat(rows, 1) for each in torch.randn(3, 64).to(dtype))
    for backend in ("cpu", "eager"):
        param = torch.nn.Parameter(weight.to(use_backend(backend), copy=True))
        optimizer, stored = stepfuse.AdamW([param], lr=0.25, **options), []
        for grad in (grads[0], grads[1].to_sparse(1)):
            step(optimizer, [grad])
            stored += [master(optimizer, param), *(decoded(optimizer.state[param], key) for key in MOMENTS)]
        samples.append(stored)
    for theirs, ours in zip(*samples, strict=True):
        low, high = torch.cat([theirs, ours]).aminmax(dim=0)
        # Five standard errors of the widest distribution in that range, and float32's own error.
        allowed = 5 * (high - low) / math.sqrt(2 * rows) + 2**-20 * theirs.abs().max()
        assert (ours.mean(0) - theirs.mean(0)).abs().le(allowed).all()
        assert ours.std(0).mean() == pytest.approx(theirs.std(0).mean().item(), rel=0.05, abs=1e-12)


@every_format
def test_resuming_is_exact_and_idle_rows_stay(name, device):
    original = make(name, device)
    step(original)
    resumed = stepfuse.AdamW(clones(params_of(original)))
    resumed.load_state_dict(through_file(original.state_dict()))
    step_all(original, resumed)
    before = snapshot(original)
    step(resumed, step(original, [sparse_rows(params_of(original)[0], [2, 0, 2]), None, None]))
    after = snapshot(original)
    assert_identical(snapshot(resumed), after)
    assert_identical(
        *([each[0][0][1], *(value[1] for value in each[1][0].values() if value.dim())] for each in (after, before))
    )


def test_any_checkpoint_loads_into_any_format():
    for source_name, target_name in itertools.product([*FORMATS, "torch"], FORMATS):
        source = torch.optim.AdamW(make_params(SHAPES)) if source_name == "torch" else make(source_name)
        step_all(source, steps=2)
        dtype, options = FORMATS[target_name]
        target = stepfuse.AdamW(
            [torch.nn.Parameter(param.detach().to(dtype)) for param in params_of(source)], **options
        )
        target.load_state_dict(through_file(source.state_dict()))
        assert options.items() <= target.param_groups[0].items()
        for old, new in zip(params_of(source), params_of(target), strict=True):
            for key in MOMENTS:
                assert_near(decoded(target.state[new], key), decoded(source.state[old], key), 1 / 60)
            if old.dtype is dtype and all(
                "master_remainder" in each for each in (source.state[old], target.state[new])
            ):
                assert_near(master(target, new), master(source, old), torch.finfo(dtype).eps / 256)
        step(target)
        assert all(param.isfinite().all() for param in params_of(target))


@every_format
def test_released_checkpoints_still_load(name):
    """The files were written by format version 1, with the result of the step that follows them."""
    saved = torch.load(FIXTURES / f"adamw-{name}.pt", weights_only=True)
    optimizer = stepfuse.AdamW(params := [torch.nn.Parameter(each) for each in saved["params"]])
    optimizer.load_state_dict(saved["optimizer"])
    assert_identical(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    step(optimizer, saved["grads"])
    for param, expected in zip(params, saved["next_masters"], strict=True):
        assert_near(master(optimizer, param), expected, 2**-15)


@only("AdamW", "SGD")
def test_torch_cannot_misread_8_bit_state(case):
    ours = make("float32-int8", case=case)
    step(ours)
    theirs = case.namesake(clones(params_of(ours)), foreach=False)
    theirs.load_state_dict(through_file(ours.state_dict()))
    with refused(ours, ValueError, "a torch optimizer that loads 8-bit state ruins it"):
        ours.load_state_dict(theirs.state_dict())
    with pytest.raises((KeyError, AttributeError)):
        step(theirs)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_an_outside_write_costs_at_most_half_a_spacing(dtype, device):
    (param,) = make_params([(64,)], dtype, device)
    optimizer = stepfuse.SGD([param], lr=1e-3)
    step(optimizer)
    param.data[:32], param.data[32:] = 0, 3
    step(optimizer, [torch.zeros_like(param)])
    assert param.tolist() == [0] * 32 + [3] * 32


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16-int8-16", "float16-bfloat16-24"])
def test_nan_is_never_hidden(name, device):
    optimizer = make(name, device, shapes=[(2, 40)])
    (param,) = params_of(optimizer)
    grad = torch.ones_like(param)
    grad[0, 3] = math.nan
    step(optimizer, [grad])
    assert param[0, 3].isnan() and decoded(optimizer.state[param], "exp_avg")[0, 3].isnan()
    assert param[1].isfinite().all()


@pytest.mark.parametrize(
    ("weight", "grad"), [(BF16, torch.float32), (torch.float32, BF16), (torch.float32, torch.float64)]
)
def test_a_gradient_may_have_another_dtype(weight, grad, device):
    (param,) = make_params([(4, 9)], weight, device)
    param.grad_dtype = grad
    twins = Twins(BY_NAME["SparseAdam"], [param], state_dtype=torch.float32)
    twins.step([each.to(grad) for each in random_grads([param.float()])])
    twins.step([sparse_rows(param.float(), [0, 1, 2, 3]).to(grad)])
    assert_near(master(twins.ours, param), twins.wide_params[0], 5e-6)


def test_channels_last_has_the_same_blocks():
    plain = make("bfloat16-int8-24", shapes=[(4, 40, 3, 3)])
    other = BY_NAME["AdamW"].make(
        [torch.nn.Parameter(params_of(plain)[0].detach().contiguous(memory_format=torch.channels_last))],
        **FORMATS["bfloat16-int8-24"][1],
    )
    step_all(plain, other, steps=2)
    assert_identical(snapshot(other), snapshot(plain))


def test_formats_that_cannot_work_are_refused():
    optimizer = make("float32-int8", shapes=[(2, 40)])
    with refused(optimizer, ValueError, "sparse in whole rows"):
        step(optimizer, [torch.ones(2, 40).to_sparse()])
    with pytest.raises(ValueError, match="no complex form"):
        step(stepfuse.Adam(make_params(dtype=torch.complex64), state_dtype=BF16))


@pytest.mark.parametrize(
    ("name", "size"),
    [("float32", "16.00"), ("bfloat16", "10.00"), ("bfloat16-int8-24", "7.03"), ("bfloat16-int8-16", "6.03")],
)
def test_explain_gives_the_bytes_per_parameter(name, size):
    assert f"bytes per parameter: {size}" in make(name, shapes=[(64, 768)]).explain()
