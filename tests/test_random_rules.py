"""Random small rules on the kernels, against the same rule run on float64 tensors."""

import random
from types import SimpleNamespace

import pytest
import torch

import stepfuse
from stepfuse import ops

from harness import assert_near, make_params, step, wide

STATE = {"element": ops.Signed(), "row": ops.PerRow(), "column": ops.PerColumn(initial=0.5), "tensor": ops.Scalar()}
SHAPES = [(2, 4, 40), (5, 300), (3, 1), (130, 270)]
# Enough small matrices for a CPU kernel of their own, with a partial vector and several chunks.
CONVOLUTIONS = [(7, 5, 1, 1), (6, 3, 2, 3), (90, 50, 3, 3)]
FORMATS = [
    (torch.float32, {}),
    (torch.float32, {"state_dtype": "int8"}),
    (torch.float64, {"max_grad_norm": 1e9}),
    (torch.bfloat16, {"state_dtype": "float32", "ema_decay": 0.5}),
    (torch.float16, {"state_dtype": "bfloat16", "master_bits": 24}),
]
ON_TENSORS = SimpleNamespace(
    mean=torch.mean,
    mean_square=lambda x, dim: x.square().mean(dim, keepdim=True),
    row_mean=lambda x: x.mean(-2, keepdim=True),
    sqrt=torch.sqrt,
    maximum=torch.maximum,
)


def expression(dice, level, depth):
    """A function of the vocabulary and the variables, whose result has exactly that level."""
    coarser = {"element": list(STATE), "row": ["row", "tensor"], "column": ["column", "tensor"], "tensor": ["tensor"]}
    kind = dice.choice(["leaf", "sum", "pair", "pair"] if depth else ["leaf"])
    if kind == "leaf":
        name = dice.choice(["p", "g", "element"]) if level == "element" else level
        return lambda _, values: getattr(values.state, name) if name in STATE else getattr(values, name)
    if kind == "sum" and level != "element":
        x, dim = expression(dice, "element", depth - 1), -1 if level == "row" else -2
        return lambda f, v: f.mean(x(f, v)) if level == "tensor" else f.mean_square(x(f, v), dim)
    a, b = expression(dice, level, depth - 1), expression(dice, dice.choice(coarser[level]), depth - 1)
    choices = [
        lambda f, v: (a(f, v) + b(f, v)) / 2,
        lambda f, v: a(f, v) / f.sqrt(1 + b(f, v) ** 2),
        lambda f, v: f.maximum(a(f, v), b(f, v)),
    ]
    if level in ("element", "row"):
        row = expression(dice, "row", depth - 1)
        choices.append(lambda f, v: a(f, v) - f.row_mean(row(f, v)) / 2)
    return dice.choice(choices)


def random_rule(seed):
    """Entries are written in any order, so some are read before they are written, after, or never."""
    dice = random.Random(seed)
    assignments = [(name, expression(dice, name, 2)) for name in dice.sample(list(STATE), dice.randint(1, 4))]
    direction = expression(dice, "element", 2)

    def update(functions, p, g, state):
        values = SimpleNamespace(p=p, g=g, state=state)
        for name, value in assignments:
            # Through the gradient, so that no entry stays at its first value.
            fresh = g if name == "element" else functions.mean(g) if name == "tensor" else None
            fresh = functions.mean_square(g, -1 if name == "row" else -2) if fresh is None else fresh
            setattr(state, name, (value(functions, values) + fresh) / 2)
        return p - 0.25 * direction(functions, values)

    return update, [name for name, _ in assignments]


def check_rule(seed, device, shapes):
    (update, written), (dtype, options) = random_rule(seed), FORMATS[seed % len(FORMATS)]
    rule = ops.rule(**STATE)(lambda p, g, state, hp: update(ops, p, g, state))
    params = make_params(shapes, dtype, device)
    optimizer = type("Random", (stepfuse.Optimizer,), {"rule": rule})(params, {}, **options)
    weights = list(map(wide, params))
    states = [
        SimpleNamespace(
            element=0 * each, row=0 * each[..., :1], column=0 * each[..., :1, :] + 0.5, tensor=0 * each.sum()
        )
        for each in weights
    ]
    for _ in range(3):
        weights = [update(ON_TENSORS, *each) for each in zip(weights, map(wide, step(optimizer)), states, strict=True)]
    spacing = {"int8": 2**-5, "bfloat16": 2**-7}.get(options.get("state_dtype"), 2**-20)
    for param, weight, state in zip(params, weights, states, strict=True):
        assert_near(param, weight, 2 * spacing + torch.finfo(dtype).eps)
        for name in {*written} & {"row", "column"}:
            assert_near(optimizer.state[param][name], getattr(state, name), 4 * spacing)


@pytest.mark.parametrize("seed", range(10))
def test_random_rules(seed, device, request):
    is_interpreted = request.node.get_closest_marker("triton")
    check_rule(seed, device, SHAPES[:3] if is_interpreted else SHAPES if seed % 2 else CONVOLUTIONS)
