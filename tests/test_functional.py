"""The functional forms against the classes, which the oracles vouch for."""

import copy
import gc
import importlib
import inspect
import weakref

import pytest
import torch

import stepfuse
from stepfuse import functional

from catalogue import CASES, every_case, over, torch_cases
from harness import SHAPES, assert_identical, clones, make_params, random_grads, step

LISTS = {
    "square_avgs": "square_avg",
    "acc_deltas": "acc_delta",
    "state_steps": "step",
    "exp_avgs": "exp_avg",
    "exp_avg_sqs": "exp_avg_sq",
    "max_exp_avg_sqs": "max_exp_avg_sq",
    "mu_products": "mu_product",
    "momentum_buffer_list": "momentum_buffer",
    "state_sums": "sum",
    "exp_infs": "exp_inf",
    "axs": "ax",
    "mus": "mu",
    "etas": "eta",
    "grad_avgs": "grad_avg",
    "prevs": "prev",
    "step_sizes": "step_size",
    "row_vars": "row_var",
    "col_vars": "col_var",
    "variances": "variance",
    "muon_momentum_bufs": "momentum_buffer",
}
PAIRS = {
    "betas": ("beta1", "beta2"),
    "etas": ("etaminus", "etaplus"),
    "step_sizes": ("step_size_min", "step_size_max"),
    "eps": ("eps1", "eps2"),
}
ADAM = dict(amsgrad=False, beta1=0.9, beta2=0.999, lr=1e-3, weight_decay=0.0, eps=1e-8, maximize=False)


def function_name(case):
    return "sparse_adam" if case.name == "SparseAdam" else case.name.lower()


@every_case
def test_apply_rule_does_what_the_class_does(case):
    params = make_params(case.shapes(SHAPES[:2]))
    optimizer, weights, states = case.make(params), clones(params), [{}, {}]
    settings = dict(optimizer.defaults)
    for grads in (None, [None, torch.randn_like(params[1])], None):
        functional.apply_rule(case.cls.rule, weights, step(optimizer, grads), states, settings)
    assert_identical([weights, states], [params, [optimizer.state[param] for param in params]])
    assert settings.items() <= optimizer.param_groups[0].items()
    assert settings.keys() >= case.cls.rule.group_state.keys()


@over([case for case in CASES if hasattr(functional, function_name(case))])
def test_a_function_does_what_its_class_does(case, device):
    params = make_params(case.shapes(SHAPES[:2]), device=device)
    optimizer = case.make(params)
    optimizer.preinitialize()
    function = getattr(functional, function_name(case))
    names = inspect.signature(function).parameters
    settings = {"has_complex": False, "maximize": False, **optimizer.defaults}
    for key, parts in PAIRS.items():
        if isinstance(settings.get(key), tuple):
            settings.update(zip(parts, settings.pop(key), strict=True))
    lists = {
        name: [copy.deepcopy(optimizer.state[p].get(key)) for p in params]
        for name, key in LISTS.items()
        if name in names
    }
    lists = {name: each if any(t is not None for t in each) else [] for name, each in lists.items()}
    if case.name in ("SGD", "LARS"):
        lists["momentum_buffer_list"] = [None] * len(params)
    weights = clones(params)
    for number in (1, 2, 3):
        if case.name == "SparseAdam":
            lists["state_steps"] = [number] * len(params)
        function(weights, step(optimizer), **lists, **{key: value for key, value in settings.items() if key in names})
    assert_identical(weights, params)
    for name, tensors in lists.items():
        for param, tensor in zip(params, tensors, strict=False):
            assert tensor is None or (optimizer.state[param][LISTS[name]] == tensor).all()


@torch_cases
def test_signatures_are_torchs(case):
    name = function_name(case)
    module = {"sparse_adam": "_functional", "muon": "_muon", "adafactor": "_adafactor"}.get(name, name)
    theirs = inspect.signature(getattr(importlib.import_module(f"torch.optim.{module}"), name)).parameters.values()
    ours = list(inspect.signature(getattr(functional, name)).parameters.values())
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]


def test_apply_rule_takes_options_and_actions():
    options = {"max_grad_norm": 0.5, "ema_decay": 0.5, "caution": True}
    optimizer = stepfuse.AdamWScheduleFree(params := make_params(dtype=torch.bfloat16), **options)
    weights, states, settings = clones(params), [{}, {}, {}], dict(optimizer.defaults)
    for grads in (None, [None, None, torch.randn_like(params[2])], None):
        functional.apply_rule(optimizer.rule, weights, step(optimizer, grads), states, settings)
    optimizer.eval()
    functional.apply_rule(optimizer.rule, weights, [None] * 3, states, settings, action="eval")
    assert_identical([weights, states], [params, [optimizer.state[param] for param in params]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rule": stepfuse.Lion}, "rule must be made with ops.rule"),
        ({"action": "eval"}, "action must be one of step, not 'eval'"),
        ({"states": [{}]}, "2 gradients and 1 states"),
        ({"states": [{}] * 2}, "a state dict of its own"),
        ({"grads": [torch.ones(2), torch.ones(3)]}, r"params\[1\]: its shape"),
        ({"settings": {"lr": 0.1}}, "hp.betas is not among"),
    ],
)
def test_apply_rule_refuses_bad_arguments(change, message):
    params, settings = [torch.ones(2), torch.ones(2)], {"lr": 0.1, "betas": (0.9, 0.9), "weight_decay": 0}
    good = dict(rule=stepfuse.Lion.rule, params=params, grads=random_grads(params), states=[{}, {}], settings=settings)
    with pytest.raises((TypeError, ValueError), match=message):
        functional.apply_rule(**good | change)
    assert_identical([params, good["states"]], [[torch.ones(2)] * 2, [{}, {}]])


def adam_state(params):
    return [
        [torch.zeros_like(p) for p in params],
        [torch.zeros_like(p) for p in params],
        [],
        [torch.tensor(0.0) for _ in params],
    ]


def test_state_in_another_layout_is_updated_in_place(device):
    params = make_params([(4, 6)], device=device)
    others, plain, odd = clones(params), adam_state(params), adam_state(params)
    odd[0], odd[3] = [torch.zeros(6, 4, device=device).t()], [torch.tensor([0])]
    for _ in range(2):
        grads = random_grads(params)
        functional.adam(params, grads, *plain, **ADAM)
        functional.adam(others, grads, *odd, **ADAM)
    assert_identical([others, odd[:2]], [params, plain[:2]])
    assert odd[3][0].item() == 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state[0].pop(), "3 parameters, but 2 entries for exp_avg"),
        (lambda state: state[1].__setitem__(1, torch.zeros(3)), r"params\[1\]: state 'exp_avg_sq' has shape \(3,\)"),
        (lambda state: state[1].__setitem__(1, torch.zeros(7, dtype=torch.int32)), r"params\[1\].*dtype torch.int32"),
        (lambda state: state[3].__setitem__(2, 0), r"params\[2\]: state 'step' must be a dense tensor"),
        (lambda state: state[1].__setitem__(2, state[0][2]), "'exp_avg_sq' shares memory with state 'exp_avg'"),
        (lambda state: state[1].clear(), "'exp_avg_sq' must be a dense tensor"),
    ],
)
def test_bad_lists_are_refused(spoil, message):
    params = make_params()
    before, state = clones(params), adam_state(params)
    spoil(state)
    with pytest.raises(ValueError, match=message):
        functional.adam(params, random_grads(params), *state, **ADAM)
    assert_identical(params, before)


def test_no_tensor_is_kept_alive():
    params = make_params()
    grads, state = random_grads(params), adam_state(params)
    functional.adam(params, grads, *state, **ADAM)
    references = [weakref.ref(each[0]) for each in (params, grads, state[0])]
    del params, grads, state
    gc.collect()
    assert [each() for each in references] == [None] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_keep_small_updates_on_average(dtype, device):
    params = [torch.ones(4000, dtype=dtype, device=device)]
    state = adam_state(params)
    for _ in range(20):
        functional.adam(params, [torch.full_like(params[0], 1e-2)], *state, **ADAM | {"lr": 1e-4})
    assert params[0].float().mean().item() == pytest.approx(1 - 20e-4, abs=2e-4)


@pytest.mark.parametrize("dampening", [0, 0.5])
def test_rules_without_a_count_draw_new_random_bits_each_step(dampening):
    params, buffers = [torch.ones(1000, dtype=torch.bfloat16)], [None]
    settings = dict(weight_decay=0, momentum=dampening, lr=1e-3, dampening=dampening, nesterov=False, maximize=False)
    for _ in range(100):
        functional.sgd(params, [torch.ones_like(params[0])], buffers, **settings)
    # A hundred roundings to steps of 1/256 have a standard deviation of at most 0.02.
    assert (params[0].float() - 0.9).abs().max() < 0.08
