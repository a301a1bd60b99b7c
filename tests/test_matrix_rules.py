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


def test_muon_stays_bounded_on_any_spectrum(native_products):
    params = [torch.nn.Parameter(torch.zeros(24, 96)) for _ in range(300)]
    bases = [torch.linalg.svd(grad, full_matrices=False) for grad in random_grads(params)]
    grads = [u * torch.rand(24) ** (20 * torch.rand(())) @ v for u, _, v in bases]
    step(stepfuse.Muon(params, lr=1.0), grads)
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
        stepfuse.Muon(copies[0], lr=0.02),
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
