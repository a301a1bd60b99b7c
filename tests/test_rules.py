"""Each rule against its oracle, on each back end."""

import inspect

import pytest
import torch

from catalogue import BY_NAME, CASES, elementwise_cases, every_case, only, over, torch_cases
from harness import (
    SHAPES,
    Twins,
    assert_identical,
    assert_near,
    clones,
    default_float64,
    make_params,
    snapshot,
    step,
    step_all,
)

VARIANTS = [
    pytest.param(case, case.needs | variant, id=f"{case.name}-{'-'.join(variant) or 'defaults'}")
    for case in CASES
    for variant in [{}, *case.variants]
]


@every_case
def test_float32_matches_the_oracle(case, device):
    twins = Twins(case, make_params(case.shapes(SHAPES), device=device))
    twins.step(steps=7)  # RAdam changes course at the sixth
    twins.check()


@pytest.mark.parametrize(("case", "settings"), VARIANTS)
def test_every_setting_matches_the_oracle_in_float64(case, settings, device):
    params = make_params(case.shapes(SHAPES[:2]), torch.float64, device)
    with default_float64():
        twins = Twins(case, params, settings)
        for rate in (1, 0.5, 0.8, 1, 0.3, 1, 1):
            for optimizer in (twins.ours, twins.oracle):
                optimizer.param_groups[0]["lr"] = rate * optimizer.defaults["lr"]
            twins.step()
    twins.check()


@pytest.mark.parametrize(("case", "settings"), [each for each in VARIANTS if "defaults" not in each.id])
def test_every_setting_changes_the_result(case, settings):
    params = make_params(case.shapes(SHAPES), torch.float64)
    for key in settings.keys() - case.needs.keys():
        without = {other: value for other, value in settings.items() if other != key}
        if "momentum" not in without and without.get("nesterov") and case.name != "Muon":
            continue  # not a valid optimizer
        a, b = case.cls(clones(params), **settings), case.cls(clones(params), **without)
        for rate in (1, 0.5, 0.8, 1, 0.3, 1, 1):
            for optimizer in (a, b):
                optimizer.param_groups[0]["lr"] = rate * optimizer.defaults["lr"]
            step_all(a, b)
        assert not all(map(torch.equal, snapshot(a)[0], snapshot(b)[0])), key


@every_case
def test_maximize_is_descent_on_the_negated_gradient(case):
    params = make_params(case.shapes(SHAPES))
    up, down = case.make(params, maximize=True), case.make(clones(params))
    for _ in range(3):
        step(down, [-grad for grad in step(up)])
    torch.testing.assert_close(snapshot(up), snapshot(down), rtol=1e-5, atol=1e-6)


@elementwise_cases
def test_complex_parameters_are_pairs_of_reals(case, device):
    twins = Twins(case, make_params(SHAPES[:2], torch.complex64, device))
    twins.step(steps=2)
    twins.step([torch.randn_like(param).conj() for param in twins.params])
    twins.check()


@every_case
def test_a_tensor_learning_rate_is_read_on_every_step(case, device):
    params = make_params(case.shapes(SHAPES[:1]), device=device)
    rate = torch.tensor([0.5], device=device)
    by_tensor, by_number = case.make(params, lr=rate), case.make(clones(params), lr=0.5)
    for value in (0.5, 0.0, 0.125):
        rate.fill_(value)
        by_number.param_groups[0]["lr"] = value
        step_all(by_tensor, by_number)
    assert_identical(snapshot(by_tensor), snapshot(by_number))


@only("AdamW", "LARS")
def test_each_group_has_its_own_numbers_within_one_batch(case, device):
    params = make_params([(40,)] * 3, device=device)
    copies, rates = clones(params), (0.1, 0.2, 0.3)
    together = case.make([{"params": [param], "lr": rate} for param, rate in zip(params, rates, strict=True)])
    for copy, rate, grad in zip(copies, rates, step(together), strict=True):
        step(case.make([copy], lr=rate), [grad])
    assert_identical(params, copies)
    assert "batch 1" not in together.explain()


@torch_cases
def test_signature_and_keys_are_torchs(case):
    ours, theirs = (list(inspect.signature(cls).parameters.values()) for cls in (case.cls, case.namesake))
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]
    assert all(p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in ours[len(theirs) :])

    params = make_params([(3, 4)])
    a, b = case.cls(params), case.namesake(clones(params))
    assert a.state_dict()["param_groups"] == b.state_dict()["param_groups"]
    assert len(a.state) == len(b.state)
    grads = [torch.randn(3, 4).to_sparse() if case.name == "SparseAdam" else torch.randn(3, 4)]
    step(b, step(a, grads))
    torch.testing.assert_close(a.state_dict()["state"], b.state_dict()["state"])


BAD_VALUES = [-1.0, float("nan"), 1.5, 0, (1.0, 0.5), (0.5, -0.1), torch.ones(2), "sum of all"]


@torch_cases
def test_what_torch_refuses_is_refused(case):
    refusals = 0
    for name in list(inspect.signature(case.namesake).parameters)[1:]:
        for value in BAD_VALUES:
            if (case.name, name, repr(value)) == ("SparseAdam", "lr", "0"):
                continue  # warm-up starts there
            try:
                case.namesake(make_params([(2, 2)]), **{name: value})
            except ValueError:
                refusals += 1
                with pytest.raises((ValueError, TypeError)):
                    case.cls(make_params([(2, 2)]), **{name: value})
            except (TypeError, RuntimeError, IndexError):
                pass  # torch has no check of its own here
    assert refusals >= 3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LARS", {"denominator": "max"}),
        ("LARS", {"trust_coefficient": -1}),
        ("NAdam", {"gradient_weight": "mu"}),
        ("NAdam", {"decay": 0.9}),
        ("Lion", {"betas": (0.9, 1.0)}),
        ("LAMB", {"eps": -1}),
        ("AdEMAMix", {"betas": (0.9, 0.99)}),
        ("AdEMAMix", {"alpha_warmup": -1}),
        ("ADOPT", {"clip_exp": -1}),
        ("Adan", {"betas": (0.9, 0.9, 1.0)}),
        ("CAME", {"eps": 1e-8}),
        ("CAME", {"clip_threshold": 0}),
        ("Prodigy", {"d0": 0}),
        ("Prodigy", {"beta3": 2}),
        ("SGDScheduleFree", {"momentum": 0}),
        ("AdamWScheduleFree", {"betas": (0, 0.9)}),
        ("Adam", {"caution": "yes"}),
        ("Adam", {"max_grad_norm": 0}),
        ("Adam", {"ema_decay": 1.5}),
        ("Adam", {"state_dtype": torch.float16}),
        ("Adam", {"master_bits": 8}),
        ("Adafactor", {"state_dtype": torch.int8}),
    ],
)
def test_our_own_settings_are_checked(name, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        BY_NAME[name].make(make_params([(2, 2)]), **settings)


@only("LARS", "LAMB")
def test_a_zero_tensor_moves(case, device):
    param = torch.nn.Parameter(torch.zeros(9, device=device))
    step(case.make([param]))
    assert param.ne(0).all()


def test_trust_clip_is_safe_at_a_zero_rate(device):
    params = make_params(device=device)
    before = clones(params)
    step(BY_NAME["LARS"].make(params, lr=0.0, trust_clip=True))
    assert_identical(params, before)


def test_a_decay_that_returns_nonsense_is_refused():
    optimizer = BY_NAME["NAdam"].make(make_params(), decay=lambda beta1, t: [beta1, beta1, beta1, None][t])
    step(optimizer)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"decay\(0.9, 3\) returned None"):
        step(optimizer)
    assert_identical(snapshot(optimizer), before)


@over([case for case in CASES if case.name != "SOAP"])  # it refuses
def test_differentiable_steps_have_the_right_gradients(case):
    if case.name in ("Lion", "Rprop"):
        # Their dependence on the gradient is a step function.
        inputs = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True), torch.randn(2, 3, dtype=torch.float64)]
    else:
        inputs = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    # Rprop takes its rate only as the first step size.
    inputs.append(torch.tensor(0.05, dtype=torch.float64, requires_grad=case.name != "Rprop"))

    def two_steps(weight, grad, rate):
        weight = weight.clone()
        with default_float64():
            optimizer = case.make([weight], lr=rate, differentiable=True)
            step(optimizer, [grad])
            step(optimizer, [grad * grad])
        return weight

    assert torch.autograd.gradcheck(two_steps, inputs, fast_mode=True)
    fused = case.make(clones(inputs[:1]), lr=0.05)
    step(fused, [inputs[1].detach()])
    step(fused, [inputs[1].detach() ** 2])
    assert_near(two_steps(*inputs), snapshot(fused)[0][0], 1e-7)
