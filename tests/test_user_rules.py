import math

import numpy as np
import pytest
import torch

import stepfuse
from stepfuse import ops

from harness import (
    assert_identical,
    assert_near,
    clones,
    make_params,
    params_of,
    refused,
    snapshot,
    sparse_rows,
    step,
    step_all,
    through_file,
    wide,
)


def optimizer_for(update, params, defaults=None, state=None, **options):
    cls = type("Mine", (stepfuse.Optimizer,), {"rule": ops.rule(**state or {})(update)})
    return cls(params, {"lr": 0.1, **(defaults or {})}, **options)


def cautious(p, g, state, hp):
    state.average = ops.lerp(state.average, g, 1 - hp.beta)
    agrees = state.average * g > 0
    return p - hp.lr * state.average * agrees / ops.maximum(ops.mean(agrees), 1e-3)


def test_a_users_rule_matches_its_statement_in_torch(device):
    (param,) = make_params([(5, 9)], device=device)
    optimizer = optimizer_for(cautious, [param], {"beta": 0.9}, {"average": ops.Signed()})
    expected, average = wide(param), 0
    for _ in range(3):
        grad = wide(step(optimizer)[0])
        average = 0.9 * average + 0.1 * grad
        agrees = (average * grad > 0).double()
        expected -= 0.1 * average * agrees / agrees.mean()
    assert_near(param, expected, 1e-6)


def test_a_users_rule_gets_every_option(device):
    def make(params):
        options = dict(max_grad_norm=1.0, ema_decay=0.9, state_dtype=torch.int8, master_bits=24, maximize=True)
        return optimizer_for(cautious, params, {"beta": 0.9}, {"average": ops.Signed()}, **options)

    original = make(make_params([(3, 40)], torch.bfloat16, device))
    step(original, [sparse_rows(params_of(original)[0], [0, 2, 0])])
    resumed = make(clones(params_of(original)))
    resumed.load_state_dict(through_file(original.state_dict()))
    step_all(original, resumed)
    assert_identical(snapshot(resumed), snapshot(original))
    assert {"average_codes", "ema", "master_remainder"} <= snapshot(original)[1][0].keys()


OPERATIONS = {
    "functions": (
        lambda p, g, hp: ops.exp(g) + ops.log(abs(p) + 1) + ops.floor(g) + ops.sqrt(abs(g)),
        lambda p, g: g.exp() + (p.abs() + 1).log() + g.floor() + g.abs().sqrt(),
    ),
    "powers": (
        lambda p, g, hp: abs(g) ** 1.5 + p**3 + 2**g + g ** (hp.lr * 0 + 3) + 0**hp.lr,
        lambda p, g: g.abs() ** 1.5 + p**3 + 2**g + g**3,
    ),
    "logic": (
        lambda p, g, hp: ops.where(~(g > 0) & (p <= 0) | (g == p), hp.lr, -g) + (g >= p),
        lambda p, g: torch.where((g <= 0) & (p <= 0), 0.1, -g) + (g >= p),
    ),
    "limits": (
        lambda p, g, hp: ops.clamp(g, -hp.lr, 0.5) + ops.minimum(p, g) * ops.sign(g),
        lambda p, g: g.clamp(-0.1, 0.5) + p.minimum(g) * g.sign(),
    ),
    "sums": (
        lambda p, g, hp: (g - ops.mean(g)) / ops.norm(g - ops.mean(g)) + ops.total(p) / ops.rows(),
        lambda p, g: (g - g.mean()) / (g - g.mean()).norm() + p.sum() / 3,
    ),
    "rows and columns": (
        lambda p, g, hp: ops.total(p * g, -1) * ops.mean(g > 0, -2) + ops.column_mean(ops.total(abs(g), -2)),
        lambda p, g: (p * g).sum(1, True) * (g > 0).double().mean(0) + g.abs().sum(0).mean(),
    ),
    "largest": (
        lambda p, g, hp: g / ops.largest(abs(g)) + ops.largest(-p * p),
        lambda p, g: g / g.abs().max() - p.square().min(),
    ),
    "remainders": (
        lambda p, g, hp: g % 0.75 + p % -2 + g // 0.5 + 49 % (ops.rows() + 46) + ops.numel() % 4,
        lambda p, g: g % 0.75 + p % -2 + g // 0.5 + 1,
    ),
    "numpy scalars": (
        lambda p, g, hp: np.float64(2) * g + np.float32(0.5) - p * np.int64(3),
        lambda p, g: 2 * g + 0.5 - 3 * p,
    ),
    "one value": (lambda p, g, hp: hp.lr * 2, lambda p, g: torch.full_like(p, 0.2)),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_vocabulary(name, dtype, device):
    ours, theirs = OPERATIONS[name]
    (param,) = make_params([(3, 7)], dtype, device)
    before = wide(param)
    (grad,) = step(optimizer_for(lambda p, g, state, hp: ours(p, g, hp), [param]))
    assert_near(param, theirs(before, wide(grad)), 50 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["tanh", "atan2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_trigonometry_is_accurate_at_every_size(name, dtype, device):
    sizes = torch.cat([torch.logspace(-15, 15, 11), torch.linspace(0, 3, 40), torch.tensor([math.inf, math.nan])])
    x, y = torch.cartesian_prod(*[torch.cat([sizes, -sizes[sizes != 0]]).to(device, dtype)] * 2).T.contiguous()
    expected = getattr(torch, name)(*map(wide, (y,) if name == "tanh" else (y, x)))
    step(optimizer_for(lambda p, g, state, hp: ops.tanh(g) if name == "tanh" else ops.atan2(g, p), [x]), [y])
    torch.testing.assert_close(wide(x), expected, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


def test_a_rule_can_act_on_every_third_step(device):
    param = torch.zeros(1, device=device)
    update = lambda p, g, state, hp: ops.where(state.step % 3 == 0, p + state.step, p)  # noqa: E731
    step_all(optimizer_for(update, [param], state={"step": ops.Count()}), steps=7)
    assert param.item() == 3 + 6


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"z": ops.Signed(initial="p")}, "starts from 'p'.*ops.FromWeight"),
        ({"z": ops.PerGroup(initial="typo")}, "starts from 'typo'"),
        ({"z": ops.Signed(initial=None)}, "must start from a number"),
        ({"z": ops.FromWeight(), "z_started": ops.Scalar()}, "reserved"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(state, message):
    with pytest.raises(ops.RuleError, match=message):
        step(optimizer_for(lambda p, g, state, hp: p - state.z, make_params(), state=state))


def test_limits_pass_nan_on(device):
    (param,) = make_params([(2,)], device=device)
    param.data[0] = math.nan
    step(
        optimizer_for(lambda p, g, state, hp: ops.minimum(ops.maximum(p, g), 1.0), [param]),
        [torch.tensor([0.0, math.nan], device=device)],
    )
    assert param.isnan().all()


MISTAKES = {
    "ops.where": lambda p, g, state, hp: p if g > 0 else -p,
    "known only when the kernel runs": lambda p, g, state, hp: p - max(hp.lr, 0.5) * g,
    "tanh is not an operation": lambda p, g, state, hp: p - torch.tanh(g),
    ".sqrt is not an operation": lambda p, g, state, hp: p - g.sqrt(),
    "numpy.sqrt is not an operation": lambda p, g, state, hp: p - np.sqrt(g),
    "those in math": lambda p, g, state, hp: p - math.sqrt(g),
    "unsupported operand": lambda p, g, state, hp: p @ g,
    "state.typo is not declared": lambda p, g, state, hp: p - state.typo,
    "hp.typo is not among": lambda p, g, state, hp: p - hp.typo * g,
    "one number per tensor": lambda p, g, state, hp: setattr(state, "scale", g),
    "advances by itself": lambda p, g, state, hp: setattr(state, "step", 1),
    "shared by many tensors": lambda p, g, state, hp: setattr(state, "common", ops.norm(g)),
    "two different values": lambda p, g, state, hp: p * ops.grand_total("x", p) - ops.grand_total("x", g),
    "dim must be": lambda p, g, state, hp: p - ops.mean(g, 0),
    "returns the new weight": lambda p, g, state, hp: None,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_points_at_its_line(message):
    update = MISTAKES[message]
    optimizer = optimizer_for(
        update, make_params(), state={"scale": ops.Scalar(), "step": ops.Count(), "common": ops.PerGroup()}
    )
    with refused(optimizer, ops.RuleError, f"(?s){message}.*test_user_rules.py:{update.__code__.co_firstlineno}"):
        step(optimizer)


def test_names_never_reach_generated_code(device):
    key = "x); raise SystemExit  # \n"

    def update(p, g, state, hp):
        setattr(state, key, getattr(state, key) + g)
        return p - getattr(hp, key) * getattr(state, key)

    params = make_params([(3,)], device=device)
    expected = params[0].detach() - 2
    optimizer = optimizer_for(update, params, {key: 2.0}, {key: ops.Signed()})
    step(optimizer, [torch.ones(3, device=device)])
    assert_identical(params[0].detach(), expected)
    text = optimizer.explain(code=True)
    assert "eager" in text or "SystemExit" not in text[text.index("import ") :]
