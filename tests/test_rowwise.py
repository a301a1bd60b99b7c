"""Rules whose sums stay within a row."""

import pytest
import torch

import stepfuse
from stepfuse import ops

from harness import assert_identical, assert_near, clones, make_params, sparse_rows, step, through_file, wide


def slice_means(x):
    return x.flatten(1).mean(1).view(-1, *[1] * (x.dim() - 1)) if x.dim() > 1 else x


def adagrad(w, g, state, t):
    g = g + 0.1 * w
    total = state.get("sum", 0.5) + slice_means(g * g)
    return w - 0.1 * g / (total.sqrt() + 1e-10), {"sum": total}


def adam(w, g, state, t):
    m = 0.9 * state.get("exp_avg", 0) + 0.1 * g
    v = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * slice_means(g * g)
    return w - 0.1 * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v.sqrt() + 1e-8), {"exp_avg": m, "exp_avg_sq": v}


def centred(w, g, state, t):
    spread = g - g.mean(-1, keepdim=True)
    last = spread.square().mean(-1, keepdim=True)
    return w - 0.1 * spread / (last + state.get("last", 0) + 1), {"last": last}


class Centred(stepfuse.Optimizer):
    """One sum inside another, and row state that is read before it is written."""

    @ops.rule(last=ops.PerRow())
    def rule(p, g, state, hp):
        spread, before = g - ops.mean(g, -1), state.last
        state.last = ops.mean_square(spread, -1)
        return p - hp.lr * spread / (state.last + before + 1)

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.1}, **options)


RULES = {
    adagrad: lambda params, **options: stepfuse.RowwiseAdagrad(params, 0.1, 0.1, 0.5, **options),
    adam: lambda params, **options: stepfuse.SparseAdam(params, 0.1, rowwise=True, **options),
    centred: Centred,
}
every_rule = pytest.mark.parametrize("formula", RULES, ids=lambda each: each.__name__)


def follow(formula, params, steps, tolerance=5e-6, **options):
    """Each step is a list of gradients, each with a mask of the rows that it names."""
    optimizer = RULES[formula](params, **options)
    weights, states = list(map(wide, params)), [{} for _ in params]
    for t, pairs in enumerate(steps, 1):
        step(optimizer, [grad for grad, _ in pairs])
        for at, (grad, named) in enumerate(pairs):
            new, state = formula(weights[at], wide(grad.to_dense()), states[at], t)
            weights[at] = torch.where(named, new, weights[at])
            initial = 0.5 * (formula is adagrad)
            states[at] = {key: torch.where(named, each, states[at].get(key, initial)) for key, each in state.items()}
    for param, weight, state in zip(params, weights, states, strict=True):
        assert_near(param, weight, tolerance)
        for key in state.keys() & optimizer.state[param].keys():
            assert_near(optimizer.state[param][key], state[key], tolerance)
    return optimizer


def named_rows(param, ids):
    named = torch.zeros(len(param), *[1] * (param.dim() - 1), dtype=torch.bool)
    named[ids] = True
    return sparse_rows(param, ids), named


def sparse_steps(params):
    return [[named_rows(param, ids) for param in params] for ids in ([4, 1, 4], [], [1] * 20 + [2, 0])]


@every_rule
def test_only_named_rows_are_walked(formula, device):
    params = make_params([(6, 20), (5, 1100), (5, 3, 2)], device=device)
    assert "made dense" not in follow(formula, params, sparse_steps(params)).explain()


@pytest.mark.parametrize("formula", [adagrad, adam], ids=["adagrad", "adam"])
def test_dense_gradients_have_slices_of_the_first_dimension(formula, device):
    params = make_params([(6, 20), (7,), (3, 4, 2, 5)], device=device)
    everywhere = torch.tensor(True)
    optimizer = follow(formula, params, [[(torch.randn_like(p), everywhere) for p in params] for _ in range(2)])
    key = "sum" if formula is adagrad else "exp_avg_sq"
    assert [optimizer.state[param][key].shape for param in params] == [(6, 1), (7,), (3, 1, 1, 1)]


def test_single_entries_name_their_rows():
    (param,) = make_params([(4, 5)])
    grad = torch.sparse_coo_tensor([[2, 0, 2], [1, 4, 3]], torch.randn(3), (4, 5), check_invariants=True)
    follow(adagrad, [param], [[(grad, torch.tensor([True, False, True, False])[:, None])]])


def test_rows_beside_8_bit_state(device):
    params = make_params([(6, 300)], device=device)
    optimizer = follow(adam, params, sparse_steps(params), 2e-2, state_dtype=torch.int8)
    assert "exp_avg_codes" in optimizer.state[params[0]]


def test_clipping_comes_before_the_row_sums(device):
    params = make_params([(6, 20)], device=device)
    clipping, plain = RULES[adagrad](params, max_grad_norm=0.5), RULES[adagrad](others := clones(params))
    (grad,) = step(clipping, [sparse_rows(params[0], [4, 1, 4])])
    step(plain, [grad * (0.5 / grad.to_dense().norm())])
    assert_near(params[0], others[0], 5e-6)


@every_rule
def test_checkpoints_resume(formula):
    params = make_params([(6, 3, 2)])
    first = follow(formula, params, sparse_steps(params))
    second = RULES[formula](others := clones(params))
    second.load_state_dict(through_file(first.state_dict()))
    step(second, step(first, [sparse_rows(params[0], [1, 3])]))
    assert_identical(others, params)


def test_slices_and_columns_do_not_mix():
    class Mixed(stepfuse.Optimizer):
        rule = ops.rule()(lambda p, g, state, hp: p - ops.slice_mean(g) * ops.mean(g, -2))

    with pytest.raises(ops.RuleError, match="not both"):
        step(Mixed(make_params([(3, 4)]), {}))
