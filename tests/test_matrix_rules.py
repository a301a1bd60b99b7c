"""What is particular to Muon and Adafactor."""

import pytest
import torch

import stepfuse

from catalogue import BY_NAME, only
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
    through_file,
    wide,
)


@pytest.mark.parametrize("shape", [(48, 48), (32, 160), (160, 32)])
@pytest.mark.parametrize("falloff", [0, 0.5, 1, 2])
def test_muon_in_its_native_precision_is_as_accurate_as_torchs(shape, falloff, native_products, device):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    grad = (u * torch.arange(1.0, min(shape) + 1) ** -falloff @ v).to(device)
    twins = Twins(BY_NAME["Muon"], [torch.nn.Parameter(torch.zeros(shape, device=device))])
    theirs = BY_NAME["Muon"].namesake(clones(twins.params), **twins.case.settings)
    step(theirs, [grad])
    twins.step([grad])
    errors = [(wide(snapshot(each)[0][0]) - twins.wide_params[0]).norm() for each in (twins.ours, theirs)]
    assert errors[0] <= 2 * errors[1] + 2**-6 * twins.wide_params[0].norm()


@pytest.mark.parametrize("coefficients", [(3.4445, -4.775, 2.0315), "polar_express"])
def test_muon_stays_bounded_on_any_spectrum(coefficients, native_products):
    params = [torch.nn.Parameter(torch.zeros(24, 96)) for _ in range(300)]
    bases = [torch.linalg.svd(grad, full_matrices=False) for grad in random_grads(params)]
    grads = [u * torch.rand(24) ** (20 * torch.rand(())) @ v for u, _, v in bases]
    step(stepfuse.Muon(params, lr=1.0, ns_coefficients=coefficients), grads)
    assert torch.linalg.matrix_norm(torch.stack(params), 2).max() < 1.3  # the exact iteration reaches 1.2


@only("Muon", "Adafactor")
def test_tensors_of_one_shape_do_not_mix(case, device):
    twins = Twins(case, make_params([(6, 20)] * 3 + [(20, 6), (2, 3, 4, 5), (2, 3, 4, 5)], device=device))
    for missing in (1, 4, None):
        twins.step([None if at == missing else grad * (at + 1) for at, grad in enumerate(random_grads(twins.params))])
    twins.check()


def test_one_optimizer_for_a_whole_model(device):
    layers = [
        torch.nn.Embedding(9, 8),
        torch.nn.Linear(8, 8),
        torch.nn.LayerNorm(8),
        torch.nn.Conv1d(8, 8, 3),
        torch.nn.Linear(8, 4),
    ]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = stepfuse.Muon(stepfuse.muon_groups(model, lr=3e-3, betas=(0.8, 0.9)), lr=0.02)
    groups = optimizer.param_groups
    assert [group["param_names"] for group in groups] == [
        ["1.weight", "3.weight"],
        ["0.weight", "4.weight"],
        ["1.bias", "2.weight", "2.bias", "3.bias", "4.bias"],
    ]
    copies = [clones(group["params"]) for group in groups]
    parts = [
        stepfuse.Muon(copies[0], lr=0.02, stacked=False),
        *(
            torch.optim.AdamW(each, 3e-3, (0.8, 0.9), weight_decay=decay)
            for each, decay in zip(copies[1:], (0.1, 0), strict=True)
        ),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, *parts)]
    for _ in range(3):
        step(optimizer)
        optimizer.load_state_dict(through_file(optimizer.state_dict()))
        for group, part in zip(groups, parts, strict=True):
            step(part, [param.grad for param in group["params"]])
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close([group["params"] for group in groups], copies)


def test_muon_names_what_is_no_matrix():
    with pytest.raises(ValueError, match=r"parameter 'bias': Muon takes real matrices.*use_muon=False"):
        stepfuse.Muon(torch.nn.Linear(2, 2).named_parameters())
    with pytest.raises(ValueError, match="complex"):
        step(stepfuse.Adafactor(make_params([(2, 2)], torch.complex64)))


def test_muon_with_8_bit_state(device):
    twins = Twins(BY_NAME["Muon"], [torch.nn.Parameter(torch.zeros(8, 300, device=device))], state_dtype=torch.int8)
    twins.step(steps=3)
    assert "momentum_buffer_codes" in twins.ours.state[twins.params[0]]
    assert_near(twins.params[0], twins.wide_params[0], 2**-5)


@only("Muon", "Adafactor")
def test_autocast_changes_nothing(case):
    params = make_params([(6, 20)])
    inside, outside = case.make(params), case.make(clones(params))
    with torch.autocast("cpu"):
        grads = step(inside)
    step(outside, grads)
    assert_identical(snapshot(inside), snapshot(outside))


def test_a_muon_step_that_fails_changes_nothing():
    matrix, vector = make_params([(4, 4), (4,)])
    optimizer = stepfuse.Muon([{"params": [vector], "use_muon": False}, {"params": [matrix]}])
    with pytest.raises(ValueError, match="adjust_lr_fn"):
        optimizer.add_param_group({"params": make_params([(2, 2)]), "adjust_lr_fn": "typo"})
    optimizer.param_groups[1]["ns_coefficients"] = (1.0, 2.0)
    with refused(optimizer, ValueError, "ns_coefficients"):
        step(optimizer)


@pytest.mark.parametrize("stacked", [False, True])
def test_the_matrices_of_a_muon_tensor(stacked, device):
    params = make_params([(3, 20, 6), (3, 20, 6), (2, 2, 5, 7), (6, 4)], device=device)
    twins = Twins(BY_NAME["Muon"], params, {"lr": 0.1, "stacked": stacked})
    twins.step(steps=2)
    twins.check()


def test_muon_does_not_guess_what_three_dimensions_are():
    params = make_params([(2, 3, 4)])
    with pytest.raises(ValueError, match=r"parameter 'experts': .*\(2, 3, 4\).*stacked=True or stacked=False"):
        stepfuse.Muon([("experts", params[0])])
    optimizer = stepfuse.Muon([{"params": params, "stacked": True}])
    del optimizer.param_groups[0]["stacked"]
    with refused(optimizer, ValueError, "stacked"):
        step(optimizer)


POLAR_EXPRESS = [
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
]


@pytest.mark.parametrize("by_name", [False, True])
def test_coefficients_for_each_iteration(by_name):
    table = [(a / 1.02, b / 1.02**3, c / 1.02**5) for a, b, c in POLAR_EXPRESS]
    params = make_params([(6, 20), (20, 6), (7, 7)], torch.float64)
    twins = Twins(BY_NAME["Muon"], params, {"lr": 0.1, "ns_coefficients": table})
    if by_name:
        twins.ours.param_groups[0]["ns_coefficients"] = "polar_express"
    twins.step()
    twins.ours.load_state_dict(through_file(twins.ours.state_dict()))
    twins.step()
    twins.check()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"ns_coefficients": "typo"}, "polar_express"),
        ({"ns_coefficients": 1.0}, "ns_coefficients"),
        ({"ns_coefficients": [(1, 2, 3), (1, 2)]}, "ns_coefficients"),
        ({"ns_coefficients": POLAR_EXPRESS[:3]}, "ns_steps must be 3"),
        ({"stacked": "yes"}, "stacked"),
    ],
)
def test_muon_refuses_bad_settings(settings, named):
    with pytest.raises(ValueError, match=named):
        stepfuse.Muon(make_params([(2, 2)]), **settings)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
        lambda optimizer: torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2),
    ],
)
def test_a_cycled_momentum_reaches_muons_adamw_groups(schedule):
    params = make_params([(7,)])
    ours = stepfuse.Muon([{"params": params, "use_muon": False}])
    theirs = torch.optim.AdamW(clones(params), weight_decay=0.1)
    schedulers = schedule(ours), schedule(theirs)
    for _ in range(6):
        step(theirs, step(ours))
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(params, theirs.param_groups[0]["params"])
